"""Leaves out the update of a step whose loss or gradient is far above those before it."""

import collections
import math
import statistics
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.optim import Optimizer

from lightning_wse._checks import check_counts, check_thresholds
from lightning_wse.callbacks._norms import gradient_norm, streaming_engine
from lightning_wse.callbacks._stepping import GradientCallback
from lightning_wse.plugin._lightning import progress

VERSION = 1
_LEAST_SPREAD = 1e-6


class SkipBadSteps(GradientCallback):
    """Skips a step whose loss or unclipped gradient norm is not finite, or is an outlier among the last ones.

    The weights and the optimizer's state then stay as they are, while the schedulers, the data and the count of steps
    go on. It logs `skipped_steps`, their number so far, and keeps their numbers from 0 in `skipped`.

    Args:
        rolling_interval_length: How many steps are remembered. Outliers are judged once half as many are.
        sigma_factor: An outlier lies so many standard deviations above their mean.
    """

    _needs_state = True

    def __init__(self, rolling_interval_length: int = 128, sigma_factor: float = 6.0) -> None:
        super().__init__()
        check_counts(2, rolling_interval_length=rolling_interval_length)
        check_thresholds(sigma_factor=sigma_factor)
        self.rolling_interval_length = rolling_interval_length
        self.sigma_factor = sigma_factor
        self.skipped: list[int] = []
        self._history: collections.deque[tuple[float, float]] = collections.deque(maxlen=rolling_interval_length)
        # Of the step's earlier batches, and of the passes of this one. Lightning has weighted each already.
        self._earlier = 0.0
        self._losses: list[Tensor] = []

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self._losses.clear()

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        self._losses.append(loss.detach().float().sum() / (trainer.scaler.get_scale() if trainer.scaler else 1))
        if (engine := streaming_engine(trainer)) is not None and not progress.accumulating(trainer):
            engine.norms.expect_gradients(self)

    def _add_losses(self, trainer: pl.Trainer) -> None:
        """Over all ranks, which must decide alike."""
        if self._losses:
            self._earlier += float(trainer.strategy.reduce(torch.stack(self._losses).sum()))
            self._losses.clear()

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        self._add_losses(trainer)
        values, self._earlier = (self._earlier, gradient_norm(trainer, optimizer)), 0.0
        is_finite = all(map(math.isfinite, values))
        if trainer.strategy.reduce_boolean_decision(not is_finite or self._is_outlier(values), all=False):
            # An optimizer passes over a parameter that has no gradient, and does not decay it either.
            optimizer.zero_grad(set_to_none=True)
            self.skipped.append(trainer.global_step)
            rank_zero_info(f"Skipped step {trainer.global_step}: loss {values[0]:.4g}, gradient norm {values[1]:.4g}")
        if is_finite:
            self._history.append(values)
        pl_module.log("skipped_steps", float(len(self.skipped)), on_step=True, on_epoch=False)

    def _is_outlier(self, values: tuple[float, float]) -> bool:
        if len(self._history) < max(self.rolling_interval_length // 2, 2):
            return False
        return any(
            value > statistics.fmean(past) + self.sigma_factor * max(statistics.pstdev(past), _LEAST_SPREAD)
            for value, past in zip(values, zip(*self._history, strict=True), strict=True)
        )

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self._add_losses(trainer)
        if (engine := streaming_engine(trainer)) is not None:
            engine.norms.release(self)

    def state_dict(self) -> dict[str, Any]:
        history = [list(each) for each in self._history]
        return {"version": VERSION, "history": history, "skipped": list(self.skipped), "loss": self._earlier}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_version(state_dict, VERSION)
        self._history.clear()
        self._history.extend(map(tuple, state_dict["history"]))
        self.skipped, self._earlier = list(state_dict["skipped"]), state_dict["loss"]
