"""A plain Lightning Trainer, as Model Zoo's hooks see it."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor

from lightning_wse.callbacks import _globals
from lightning_wse.callbacks._base import Callback, Outputs
from lightning_wse.callbacks._view import TrainerView, scalars_of
from lightning_wse.loggers import Logger
from lightning_wse.plugin._lightning import progress


@dataclasses.dataclass(frozen=True)
class Loop:
    """The Trainer's limits, under the names of Model Zoo's loops."""

    max_steps: int | None
    num_epochs: int | None
    eval_steps: int | None
    grad_accum_steps: int


@dataclasses.dataclass
class Batch:
    """The batch that is under way."""

    training: bool
    index: int
    first: bool
    final: bool
    steps: bool = False
    # Of the batch's loss, that of the micro-batch in hand.
    share: float = 1.0
    outputs: Outputs | None = None
    loss: Tensor | None = None


@dataclasses.dataclass(frozen=True)
class Turn:
    """One callback's place in a Lightning hook. Loggers go with the first, and global callbacks with the last."""

    view: "PlainView"
    callback: Callback
    first: bool
    last: bool

    def call(self, hook_name: str, *args: Any) -> None:
        view = self.view
        loggers, registered = view.hooked_loggers if self.first else [], view.registered if self.last else []
        for each in (*loggers, self.callback, *registered):
            if callable(hook := getattr(each, hook_name, None)):
                hook(view, view.model, *args)


class PlainView(TrainerView):
    def __init__(self, trainer: "pl.Trainer") -> None:
        super().__init__()
        self.lightning = trainer
        self.model_dir = self.summary_dir = self.artifact_dir = Path(trainer.default_root_dir)
        self.batch: Batch | None = None
        # Lightning counts a step for its loggers long after the batch has ended.
        self.completed = 0
        # Of the batches since the last optimizer step.
        self.losses: list[Tensor] = []

    @property
    def model(self) -> "pl.LightningModule":
        return self.lightning.lightning_module

    @property
    def optimizer(self) -> torch.optim.Optimizer | None:
        return next(iter(self.lightning.optimizers), None)

    @property
    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return self.lightning.optimizers

    @property
    def schedulers(self) -> list[Any]:
        return [config.scheduler for config in self.lightning.lr_scheduler_configs]

    @property
    def loggers(self) -> Sequence[Any]:
        return self.lightning.loggers

    @property
    def logger(self) -> logging.Logger:
        """A child of Lightning's, whose messages reach the console."""
        return logging.getLogger("lightning.pytorch.wse")

    @property
    def loop(self) -> Loop:
        trainer: Any = self.lightning
        limits = (trainer.max_steps, trainer.max_epochs, trainer.limit_val_batches)
        steps, epochs, batches = (each if isinstance(each, int) and each >= 0 else None for each in limits)
        return Loop(steps, epochs, batches, trainer.accumulate_grad_batches)

    @property
    def listed(self) -> list[Callback]:
        """None while a Tuner runs its trials with callbacks of its own."""
        return [each for each in self.lightning.callbacks if isinstance(each, Callback)]  # type: ignore[attr-defined]

    @property
    def hooked_loggers(self) -> list[Logger]:
        return [each for each in self.loggers if isinstance(each, Logger)]

    @property
    def registered(self) -> list[Callback]:
        listed = set(map(id, self.listed))
        return [each for each in _globals.registered.values() if id(each) not in listed]

    @property
    def all_callbacks(self) -> list[Any]:
        everything = self.lightning.callbacks  # type: ignore[attr-defined]
        return [*self.hooked_loggers, *everything, *self.registered] if self.listed else []

    def turn_of(self, callback: Callback) -> Turn:
        listed = self.listed or [callback]
        return Turn(self, callback, first=callback is listed[0], last=callback is listed[-1])

    def ends_fit(self, optimizer_steps: int) -> bool:
        """Whether training stops after the current batch, with which Lightning has made that many steps."""
        trainer, loop = self.lightning, self.loop
        last_epoch = loop.num_epochs is not None and trainer.current_epoch + 1 >= loop.num_epochs
        last_step = loop.max_steps is not None and optimizer_steps >= loop.max_steps
        return last_step or (last_epoch and progress.last_training_batch(trainer))

    @property
    def global_step(self) -> int:
        trainer = self.lightning
        after_a_step = trainer.state.fn == "fit" and trainer.validating and not progress.accumulating(trainer)
        return max(progress.logger_step(trainer) + after_a_step, self.completed)

    @property
    def should_run_optimizer_step(self) -> bool:
        return self.batch is None or not self.batch.training or self.batch.steps

    @property
    def is_log_step(self) -> bool:
        batch, every = self.batch, self.lightning.log_every_n_steps  # type: ignore[attr-defined]
        if batch is None:
            return True
        count = self._logging_step if batch.training else batch.index + 1
        return every > 0 and self.should_run_optimizer_step and (count % every == 0 or batch.final)

    @property
    def is_first_iteration(self) -> bool:
        return self.batch is not None and self.batch.first

    @property
    def is_final_iteration(self) -> bool:
        return self.batch is not None and self.batch.final

    @property
    def _lightning(self) -> "pl.Trainer":
        return self.lightning

    @property
    def _logging_step(self) -> int:
        if self.batch is not None and self.batch.training:
            return progress.logger_step(self.lightning) + 1
        return self.global_step

    @property
    def _step_loss(self) -> Tensor | None:
        """The ranks exchange their losses when this is first read, so all must read it."""
        batch = self.batch
        if batch is None:
            return None
        losses = self.losses if batch.training else loss_in(batch.outputs)
        if batch.loss is None and losses:
            strategy = self.lightning.strategy
            batch.loss = strategy.reduce(torch.stack(losses).mean().to(strategy.root_device), reduce_op="mean")
        return batch.loss

    @property
    def _work_dir(self) -> Path:
        if self._is_global_zero:
            self.artifact_dir.mkdir(parents=True, exist_ok=True)
        return self.artifact_dir

    @property
    def _is_global_zero(self) -> bool:
        return self.lightning.is_global_zero

    def _write_checkpoint(self, state: dict[str, Any], path: str | Path) -> None:
        strategy = self.lightning.strategy
        # Through the class, since the bridge has put its hooks around the instance's method.
        type(strategy).save_checkpoint(strategy, state, path)
        strategy.barrier()

    def log_metrics(self, /, **values: Any) -> None:
        """As with `self.log`, monitors see a number at once and on every rank, whether or not this step logs."""
        prefix = f"{self.name_scope_path}/" if self._scopes else ""
        device = self.lightning.strategy.root_device
        numbers = {prefix + name: torch.tensor(float(each), device=device) for name, each in scalars_of(values).items()}
        progress.offer_to_monitors(self.lightning, numbers)
        super().log_metrics(**values)


def loss_in(outputs: Outputs | None) -> list[Tensor]:
    """The loss, if there is one and it is a single number."""
    loss = (outputs or {}).get("loss")
    return [loss.detach().float().reshape(())] if isinstance(loss, Tensor) and loss.numel() == 1 else []
