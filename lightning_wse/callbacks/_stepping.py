"""What the callbacks that follow Lightning's optimizer steps share."""

from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch import strategies
from torch import Tensor
from torch.optim import Optimizer

from lightning_wse._checks import wrong_version
from lightning_wse.plugin._lightning import progress
from lightning_wse.plugin._strategy import WSEStrategy
from lightning_wse.streaming._torch import unscales_itself


def falls_on(steps_made: int, every: int | None, first: int = 2) -> bool:
    """Levanter's rule, whose steps are numbered from 0."""
    return every is not None and steps_made > first and (steps_made - 1) % every == 0


def is_last_step(trainer: pl.Trainer) -> bool:
    """Whether the optimizer step that has just been made ends the fit."""
    last_epoch = 0 <= (trainer.max_epochs or 0) <= trainer.current_epoch + 1
    return 0 <= trainer.max_steps <= trainer.global_step or (last_epoch and progress.last_training_batch(trainer))


def copy_of(trainer: pl.Trainer, tensor: Tensor) -> Tensor:
    """Under streaming it is made in MemoryX."""
    strategy = trainer.strategy
    return strategy._take_in(tensor.detach()) if isinstance(strategy, WSEStrategy) else tensor.detach().clone()


def check_sees_tensors(name: str, trainer: pl.Trainer) -> None:
    if isinstance(trainer.strategy, (strategies.FSDPStrategy, strategies.DeepSpeedStrategy)):
        raise ValueError(
            f"{name} needs the model's own weights and gradients, which {type(trainer.strategy).__name__} hides. "
            "Use wse, ddp, TensorParallelStrategy or a single device."
        )


def check_unscaled(name: str, trainer: pl.Trainer, optimizer: Optimizer) -> None:
    if trainer.scaler is not None and unscales_itself(optimizer):
        raise ValueError(
            f"{name} needs the unscaled gradients, which a fused optimizer under a loss scaler never shows. "
            "Leave `fused` out, or use bf16-mixed."
        )


class StepCallback(pl.Callback):
    """Has Lightning's hooks. Whatever it puts on `_patches` lasts until the end of the Trainer's call."""

    _reads_tensors = True
    # Whether a resume without its state would be another run.
    _needs_state = False

    def __init__(self) -> None:
        self._patches = ExitStack()

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._patches.close()
        if stage == "fit" and not pl_module.automatic_optimization:
            raise ValueError(
                f"{type(self).__name__} follows the steps of Lightning's automatic optimization, which neither a "
                "module that steps its own optimizers nor lightning_wse.Trainer uses. Leave the callback out."
            )
        if self._reads_tensors:
            check_sees_tensors(type(self).__name__, trainer)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._patches.close()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._patches.close()

    def _check_version(self, state: dict[str, Any], version: int) -> None:
        if state.get("version") != version:
            raise ValueError(
                wrong_version(f"The checkpoint's state of {type(self).__name__}", state.get("version"), version)
            )


class GradientCallback(StepCallback):
    """Reads the gradients before each step."""

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for optimizer in trainer.optimizers:
            check_unscaled(type(self).__name__, trainer, optimizer)
