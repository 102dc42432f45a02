"""Counts samples and steps against the clock."""

import collections
import dataclasses
import time
from collections.abc import Mapping
from typing import Any

# The share of the earlier rate in the recent one.
_SMOOTHING = 0.4


def samples_in(batch: Any) -> int:
    """The length of the first array in the batch, or of a list that holds none."""
    if shape := getattr(batch, "shape", None):
        return shape[0]
    if isinstance(batch, Mapping):
        return next(filter(None, map(samples_in, batch.values())), 0)
    if isinstance(batch, (list, tuple)):
        return next(filter(None, map(samples_in, batch)), len(batch))
    return samples_in(vars(batch)) if dataclasses.is_dataclass(batch) and hasattr(batch, "__dict__") else 0


@dataclasses.dataclass
class Meter:
    samples: int = 0
    steps: int = 0
    seconds: float = 0.0
    rate: float = 0.0
    # How many batches had each shape.
    shapes: collections.Counter[Any] = dataclasses.field(default_factory=collections.Counter)
    _since: float = dataclasses.field(default_factory=lambda: time.perf_counter())

    def resume(self) -> None:
        """Leaves out the time since the last batch."""
        self._since = time.perf_counter()

    def add(self, samples: int, steps: int) -> None:
        now = time.perf_counter()
        seconds, self._since = max(now - self._since, 1e-9), now
        latest = samples / seconds
        self.rate = _SMOOTHING * self.rate + (1 - _SMOOTHING) * latest if self.seconds else latest
        self.samples, self.steps, self.seconds = self.samples + samples, self.steps + steps, self.seconds + seconds

    @property
    def global_rate(self) -> float:
        return self.samples / self.seconds if self.seconds else 0.0

    @property
    def step_rate(self) -> float:
        return self.steps / self.seconds if self.seconds else 0.0


class Metered:
    """Hooks that keep one meter for each training segment and each validation."""

    def __init__(self) -> None:
        super().__init__()
        self._meter = self._training_meter = Meter()

    def on_train_start(self, trainer: Any, model: Any, train_dataloader: Any, loop: Any, loop_idx: int) -> None:
        self._meter = self._training_meter = Meter()

    def on_train_batch_start(self, trainer: Any, model: Any, batch: Any, batch_idx: int) -> None:
        self._back_to_training()

    def on_train_batch_end(self, trainer: Any, model: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._count(trainer, batch, steps=trainer.should_run_optimizer_step)

    def on_train_end(self, trainer: Any, model: Any, loop: Any, loop_idx: int) -> None:
        self._back_to_training()

    def on_validate_start(self, trainer: Any, model: Any, val_dataloader: Any, loop: Any) -> None:
        self._meter = Meter()

    def on_validate_batch_end(self, trainer: Any, model: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._count(trainer, batch, steps=1)

    def _back_to_training(self) -> None:
        """In a plain Trainer, validations lie inside the one segment."""
        if self._meter is not self._training_meter:
            self._meter = self._training_meter
            self._meter.resume()

    def _count(self, trainer: Any, batch: Any, steps: int) -> None:
        ranks = 1 if trainer._lightning is None else trainer._lightning.world_size
        self._meter.add(samples_in(batch) * ranks, steps)
