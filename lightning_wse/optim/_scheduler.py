"""The base of every scheduler: a closed form in the number of updates, written into the optimizer's groups."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_wse.optim._base import DECAY_FACTOR, RATE_FACTOR, TAGS
from lightning_wse.optim._checks import as_names, check_number
from lightning_wse.optim._unlisted import unlisted
from lightning_wse.streaming._optimizer import Group

Tags = str | list[str] | None


@unlisted
class Scheduler(torch.optim.lr_scheduler.LRScheduler, abc.ABC):
    """Sets the entry ``param_group_key`` of an optimizer's groups to ``value_at(updates so far)``.

    The constructor writes the first value, so a subclass sets its own attributes before calling it.

    Args:
        total_iters: How many updates this scheduler lasts as a child of a sequential one.
        last_epoch: One less than the position to start from.
        param_group_tags: Cover only the groups that have one of these tags.
    """

    param_group_key: ClassVar[str]
    _factor_key: ClassVar[str] = DECAY_FACTOR
    _argument_names: ClassVar[Mapping[str, str]] = {}  # Where they are not those of the learning-rate class.

    def __init__(
        self, optimizer: Optimizer, total_iters: int | None = None, last_epoch: int = -1, param_group_tags: Tags = None
    ) -> None:
        name, key = type(self).__name__, self.param_group_key
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{name} takes an optimizer first, not {optimizer!r}.")
        if total_iters is not None:
            self._check(total_iters=total_iters)
        if last_epoch < -1:
            raise ValueError(f"{name}: last_epoch must be at least -1, not {last_epoch}.")
        self.optimizer = optimizer
        self.total_iters = total_iters
        self.param_group_tags = None if param_group_tags is None else as_names("param_group_tags", param_group_tags)
        covered = list(filter(self.covers, optimizer.param_groups))
        if not covered:
            known = sorted({tag for group in optimizer.param_groups for tag in group.get(TAGS, ())})
            raise ValueError(
                f"{name}: no parameter group has one of the param_group_tags {self.param_group_tags}. "
                f"The optimizer's tags are {known}; its `params` entries give them."
            )
        if not all(key in group for group in covered):
            raise ValueError(f"{name} sets {key}, which {type(optimizer).__name__} does not have.")
        # What this scheduler is about to overwrite, for a parent that turns out to cover fewer groups.
        self._found = [_plain(group.get(key)) for group in optimizer.param_groups]
        self._start = last_epoch + 1
        super().__init__(optimizer)

    @abc.abstractmethod
    def value_at(self, step: int) -> float:
        """The value for the update that follows ``step`` others."""

    def covers(self, group: Group) -> bool:
        """Whether this scheduler writes into ``group``."""
        return self.param_group_tags is None or any(tag in self.param_group_tags for tag in group.get(TAGS, ()))

    def step(self, epoch: int | None = None) -> None:
        """Move on by one update, or to the position ``epoch``."""
        if epoch is None:
            epoch = self._start if self.last_epoch < 0 else self.last_epoch + 1
        self.last_epoch = epoch
        self.apply()

    def apply(self) -> None:
        """Write the current value into the groups again, as after loading the optimizer's state."""
        for group in filter(self.covers, self.optimizer.param_groups):
            self._write(group, self._value_for(group, self.last_epoch))

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Move to the position of a state of ours, torch's or Model Zoo's. The formula stays the constructor's."""
        if "last_epoch" not in state_dict:
            raise ValueError(f"{type(self).__name__} cannot load a state without last_epoch: {sorted(state_dict)}.")
        check_number("The saved last_epoch", state_dict["last_epoch"])
        self.step(int(state_dict["last_epoch"]))

    def get_last_value(self) -> list[float]:
        """The value in force in each of the optimizer's groups."""
        return [_plain(group[self.param_group_key]) for group in self.optimizer.param_groups]

    def get_last_lr(self) -> list[float | Tensor]:
        return [_plain(group["lr"]) for group in self.optimizer.param_groups]

    def get_lr(self) -> list[float | Tensor]:
        is_rate = self.param_group_key == "lr"
        return [
            self._value_for(group, self.last_epoch) if is_rate and self.covers(group) else group["lr"]
            for group in self.optimizer.param_groups
        ]

    def _value_for(self, group: Group, step: int) -> float:
        return self.value_at(step)

    def _reference(self) -> float:
        """What a chain divides this scheduler's value by."""
        return getattr(self, "initial_val", None) or self.value_at(0)

    def _write(self, group: Group, value: float) -> None:
        if isinstance(group[self.param_group_key], Tensor):  # A compiled step holds on to this very tensor.
            group[self.param_group_key].fill_(value)
        else:
            group[self.param_group_key] = None if value is None else float(value)

    def _named(self, argument: str) -> str:
        return f"{type(self).__name__}: {self._argument_names.get(argument, argument)}"

    def _check(self, *, positive: bool = False, **arguments: Any) -> None:
        for name, value in arguments.items():
            check_number(self._named(name), value, positive=positive)


class LRScheduler(Scheduler):
    """The base of learning-rate schedulers. A subclass defines ``value_at``."""

    param_group_key = "lr"
    _factor_key = RATE_FACTOR


class WeightDecayScheduler(Scheduler):
    """The base of weight-decay schedulers, which write into exempt groups too. A subclass defines ``value_at``."""

    param_group_key = "weight_decay"


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value
