"""Levanter's schedule: cycles of a warm-up, a plateau and a decay."""

import bisect
import itertools
import math
from typing import Literal, get_args

from torch.optim import Optimizer

from lightning_wse._checks import check_choice
from lightning_wse.optim._checks import check_number
from lightning_wse.optim._scheduler import LRScheduler, Tags

Shape = Literal["constant", "cosine", "linear", "inv", "inv_sqrt"]
# `inv_sqrt` stays at the peak for so many steps.
_TIMESCALE = 10_000


class _NoFloor(ValueError, ZeroDivisionError):
    """Levanter raises the second."""


class Curve:
    """The formula, which needs no optimizer. Each message starts with the name of an argument."""

    def __init__(
        self,
        learning_rate: float,
        num_train_steps: int,
        warmup: float = 0.01,
        rewarmup: float = 0,
        decay: float | None = None,
        lr_schedule: Shape = "cosine",
        min_lr_ratio: float = 0.1,
        cycle_length: float | list[int] | None = None,
    ) -> None:
        check_number("learning_rate", learning_rate)
        check_number("min_lr_ratio", min_lr_ratio)
        check_choice("lr_schedule", lr_schedule, get_args(Shape))
        if num_train_steps < 1 or num_train_steps % 1:
            raise ValueError(f"num_train_steps must be a whole number of at least 1, not {num_train_steps!r}.")
        if min_lr_ratio > 1:
            raise ValueError(f"min_lr_ratio is the last rate's share of the peak, so at most 1, not {min_lr_ratio!r}.")
        if lr_schedule == "inv" and not min_lr_ratio:
            raise _NoFloor("min_lr_ratio must be above 0 for lr_schedule='inv', which divides by it.")
        for name, value in {"warmup": warmup, "rewarmup": rewarmup, "decay": decay or 0}.items():
            _check_span(name, value)
        self._peak, self._ratio, self._shape = learning_rate, min_lr_ratio, lr_schedule
        self._warmup, self._rewarmup, self._decay = warmup, rewarmup, decay
        self._steps = int(num_train_steps)
        self.starts = _cycle_starts(cycle_length, self._steps)

    def __call__(self, step: int) -> float:
        check_number("step", step)
        cycle = bisect.bisect_right(self.starts, step) - 1
        offset, (warm, plateau_end, decay) = step - self.starts[cycle], self._parts(cycle)
        if offset < warm:
            start = self._end_of(cycle - 1) if cycle else 0.0
            return start + (self._peak - start) * offset / warm
        return self._peak * (1.0 if offset < plateau_end else self._share(offset - plateau_end, warm, decay))

    def _parts(self, cycle: int) -> tuple[int, int, int]:
        """The length of the warm-up, where the decay starts, and its length."""
        length = (self.starts[cycle + 1] if cycle + 1 < len(self.starts) else self._steps) - self.starts[cycle]
        warm = min(_steps_of(self._rewarmup if cycle else self._warmup, length), length)
        decay = min(length if self._decay is None else _steps_of(self._decay, length), length - warm)
        return warm, length - decay, decay

    def _end_of(self, cycle: int) -> float:
        warm, _, decay = self._parts(cycle)
        return self._peak * self._share(decay, warm, decay)

    def _share(self, done: int, warm: int, decay: int) -> float:
        """Of the peak, ``done`` steps into the decay."""
        floor = self._ratio
        if not decay or self._shape == "constant":
            return 1.0
        if self._shape == "inv":
            return max(floor, 1 / (1 + (1 / floor - 1) * max(done, 1) / decay))
        if self._shape == "inv_sqrt":
            return max(floor, min(1.0, math.sqrt(_TIMESCALE / max(done + warm, 1))))
        progress = min(done, decay) / decay
        return floor + (1 - floor) * (
            1 - progress if self._shape == "linear" else (1 + math.cos(math.pi * progress)) / 2
        )


def _check_span(name: str, value: float) -> None:
    check_number(name, value)
    if value > 1 and value % 1:
        raise ValueError(f"{name} must be a fraction from 0 to 1 or a whole number of steps, not {value!r}.")


def _steps_of(span: float, total: int) -> int:
    return int(span * total if span <= 1 else span)


def _cycle_starts(given: float | list[int] | None, steps: int) -> range | list[int]:
    if isinstance(given, (list, tuple)):
        if not given or any(type(each) is not int or each < 1 for each in given):
            raise ValueError(f"cycle_length must list whole numbers of steps, of at least 1, not {given!r:.80}.")
        if sum(given) > steps:
            raise ValueError(f"cycle_length sums to {sum(given)} steps, and the run has {steps}. Shorten the cycles.")
        return [each for each in (0, *itertools.accumulate(given)) if each < steps]
    _check_span("cycle_length", 1 if given is None else given)
    length = steps if given is None else _steps_of(given, steps)
    if not length:
        raise ValueError(f"cycle_length is {given!r}, which is less than one of the run's {steps} steps. Raise it.")
    # A remainder makes the last cycle longer.
    return range(0, max(steps // length, 1) * length, length)


class WarmupDecayLR(LRScheduler):
    """Cycles of a linear warm-up, a plateau and a decay, as in Levanter.

    A length from 0 to 1 is a fraction of its cycle, so 1 is all of it. A larger one is a number of steps.

    Args:
        learning_rate: The peak.
        num_train_steps: The length of all cycles together.
        warmup: Of the first cycle, from 0.
        rewarmup: Of each later cycle, from where the last one ended.
        decay: By default all that follows the warm-up.
        lr_schedule: The shape of the decay.
        min_lr_ratio: The end of the decay, as a share of the peak.
        cycle_length: A fraction of the run or a number of steps, or a list of numbers. By default there is one cycle.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        learning_rate: float,
        num_train_steps: int,
        warmup: float = 0.01,
        rewarmup: float = 0,
        decay: float | None = None,
        lr_schedule: Shape = "cosine",
        min_lr_ratio: float = 0.1,
        cycle_length: float | list[int] | None = None,
        param_group_tags: Tags = None,
    ) -> None:
        self._curve = Curve(
            learning_rate, num_train_steps, warmup, rewarmup, decay, lr_schedule, min_lr_ratio, cycle_length
        )
        super().__init__(optimizer, num_train_steps, param_group_tags=param_group_tags)

    def value_at(self, step: int) -> float:
        return self._curve(step)
