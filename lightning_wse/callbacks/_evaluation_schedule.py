"""Validates and runs the harnesses at Levanter's steps."""

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn

from lightning_wse._checks import check_counts
from lightning_wse.callbacks._harness import Harness
from lightning_wse.callbacks._stepping import StepCallback, falls_on, is_last_step
from lightning_wse.plugin._lightning.monitors import MONITORS
from lightning_wse.plugin._lightning.steps import validating_when
from lightning_wse.plugin._patching import swapped

STEPS_PER_EVAL, _STEPS_PER_TASK_EVAL = 1000, 10_000


class EvaluationSchedule(StepCallback):
    """Evaluates after each step whose number, counted from 0, is above 1 and a multiple of n, and after the last.

    Args:
        steps_per_eval: n for validation, in place of the Trainer's intervals. By default 1000.
        steps_per_task_eval: n for each harness that has no schedule of its own. By default 10,000.
    """

    _reads_tensors = False

    def __init__(self, steps_per_eval: int | None = None, steps_per_task_eval: int | None = None) -> None:
        super().__init__()
        check_counts(1, steps_per_eval=steps_per_eval, steps_per_task_eval=steps_per_task_eval)
        self.steps_per_eval = steps_per_eval
        self.steps_per_task_eval = steps_per_task_eval

    def _harnesses(self, trainer: pl.Trainer) -> list[Harness]:
        listed = [each for each in trainer.callbacks if isinstance(each, Harness)]  # type: ignore[attr-defined]
        free = [each for each in listed if each.every_n_steps is None and each.every_n_vals == 1]
        if self.steps_per_task_eval is not None and not free:
            raise ValueError(
                "steps_per_task_eval: no tasks would follow it. Add an EleutherEvalHarness, without every_n_steps or "
                "every_n_vals, to the Trainer's callbacks."
            )
        return free

    def _check_run(self, trainer: pl.Trainer) -> None:
        self._harnesses(trainer)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        for harness in self._harnesses(trainer):
            every = self.steps_per_task_eval or _STEPS_PER_TASK_EVAL
            self._patches.enter_context(swapped(harness, every_n_steps=every, _counts_from_zero=True))

        def is_due() -> bool:
            return falls_on(trainer.global_step, self.steps_per_eval or STEPS_PER_EVAL) or is_last_step(trainer)

        self._patches.enter_context(validating_when(trainer, is_due))

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.steps_per_eval is not None and not (trainer.enable_validation and trainer.val_dataloaders):
            rank_zero_warn("steps_per_eval has no effect, since the run has no validation data or no validation_step.")
        watches = any(isinstance(each, MONITORS) and each.monitor for each in trainer.callbacks)  # type: ignore[attr-defined]
        if watches and trainer.val_check_interval == 1.0 and trainer.check_val_every_n_epoch == 1:
            rank_zero_warn(
                "EarlyStopping and ModelCheckpoint will act only at the ends of epochs. For them to act after each "
                "validation, give the Trainer check_val_every_n_epoch=None and any whole val_check_interval."
            )
