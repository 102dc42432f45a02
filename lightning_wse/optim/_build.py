"""Turns a trainer's ``schedulers`` into those that it steps."""

import itertools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler as TorchScheduler
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_wse.optim._base import RATE_FACTOR, check_has_rate
from lightning_wse.optim._composites import Composite, ScalePerParam
from lightning_wse.optim._scheduler import Scheduler
from lightning_wse.optim.lr_scheduler import ScalePerParamLR
from lightning_wse.streaming._optimizer import Group

Given = TorchScheduler | Callable[[Optimizer], TorchScheduler]


def build_schedulers(optimizer: Optimizer, schedulers: Given | Iterable[Given | None] | None) -> list[TorchScheduler]:
    """One scheduler for each that is given, in order, with the groups' rate factors applied."""
    given = schedulers if isinstance(schedulers, Iterable) else [schedulers]
    built = [each(optimizer) if callable(each) else each for each in given if each is not None]
    for index, each in enumerate(built):
        if not isinstance(each, TorchScheduler):
            raise ValueError(f"schedulers[{index}] must be a scheduler or a function that returns one, not {each!r}.")
        if isinstance(each, ReduceLROnPlateau):
            raise ValueError(f"schedulers[{index}]: ReduceLROnPlateau needs a metric, and schedulers here get none.")
        if each.optimizer is not optimizer:
            raise ValueError(f"schedulers[{index}], a {type(each).__name__}, was built on another optimizer.")
    _check_overlaps(built, optimizer.param_groups)
    if adjusted := [group for group in optimizer.param_groups if group.get(RATE_FACTOR, 1) != 1]:
        if not all(any(_key(each) == "lr" and _covers(each, group) for each in built) for group in adjusted):
            warnings.warn(
                "Rate factors (adjust_learning_rate or muP) have no effect on groups that no learning-rate scheduler "
                "covers. Add one, such as ConstantLR.",
                stacklevel=2,
            )
        built = [_scaled(each) if _key(each) == "lr" else each for each in built]
    for each in built:
        if isinstance(each, Scheduler):  # Building one may have overwritten the groups of another.
            each.apply()
    for group in optimizer.param_groups:
        if group["params"]:
            check_has_rate(optimizer, group)
    return built


def _key(scheduler: TorchScheduler) -> str:
    return scheduler.param_group_key if isinstance(scheduler, Scheduler) else "lr"


def _covers(scheduler: TorchScheduler, group: Group) -> bool:
    return not isinstance(scheduler, Scheduler) or scheduler.covers(group)


def _check_overlaps(schedulers: list[TorchScheduler], groups: list[Group]) -> None:
    for (i, first), (j, second) in itertools.combinations(enumerate(schedulers), 2):
        shared = [index for index, group in enumerate(groups) if _covers(first, group) and _covers(second, group)]
        if shared and _key(first) == _key(second):
            raise ValueError(
                f"schedulers[{i}] ({type(first).__name__}) and schedulers[{j}] ({type(second).__name__}) both set "
                f"{_key(first)} in the parameter groups {shared}. Give them param_group_tags that share no group, or "
                "join them in a sequential or chained scheduler."
            )


def _applies_factors(scheduler: TorchScheduler) -> bool:
    if isinstance(scheduler, ScalePerParam):
        return True
    return isinstance(scheduler, Composite) and any(map(_applies_factors, scheduler.children))


def _scaled(scheduler: TorchScheduler) -> TorchScheduler:
    if isinstance(scheduler, ReduceLROnPlateau):
        raise ValueError("Rate factors (adjust_learning_rate or muP) do not work with ReduceLROnPlateau.")
    if not isinstance(scheduler, Scheduler):
        return _ScaledTorchScheduler(scheduler)
    return scheduler if _applies_factors(scheduler) else ScalePerParamLR(scheduler.optimizer, scheduler)


class _ScaledTorchScheduler(TorchScheduler):
    """torch's schedulers work from the rates in the groups, so this one shows them the rates without factors."""

    def __init__(self, scheduler: TorchScheduler) -> None:
        self.optimizer = scheduler.optimizer
        self.scheduler = scheduler
        self._scale()

    def _scale(self) -> None:
        self._rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.apply()

    def apply(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * group.get(RATE_FACTOR, 1)

    def step(self, epoch: int | None = None) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate
        self.scheduler.step()
        self._scale()

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"scheduler": self.scheduler.state_dict(), "rates": self._rates}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state_dict["scheduler"])
        self._rates = list(state_dict["rates"])
        self.apply()
