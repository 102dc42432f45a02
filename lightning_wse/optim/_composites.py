"""The formulas that are made of other schedulers. Children are only asked for values, and never stepped."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from torch.optim import Optimizer

from lightning_wse.optim._checks import as_names
from lightning_wse.optim._decays import checked_milestones
from lightning_wse.optim._scheduler import Scheduler, Tags
from lightning_wse.streaming._optimizer import Group

if TYPE_CHECKING:
    Child = Scheduler | Callable[[Optimizer], Scheduler]
else:
    # A recipe can only give the second kind, and with a union its errors would speak of both.
    Child = Callable[[Optimizer], Scheduler]


class Composite(Scheduler):
    children: list[Scheduler]

    def _adopt(self, optimizer: Optimizer, given: Sequence[Child], argument: str) -> None:
        if not isinstance(given, Sequence) or not given:
            raise ValueError(f"{self._named(argument)} must be a list of at least one scheduler, not {given!r}.")
        self.children = [each(optimizer) if callable(each) else each for each in given]
        for child in self.children:
            if not isinstance(child, Scheduler) or child.param_group_key != self.param_group_key:
                raise ValueError(
                    f"{self._named(argument)} takes only {self.param_group_key} schedulers of lightning_wse.optim, "
                    f"not {type(child).__module__}.{type(child).__name__}."
                )
            if child.optimizer is not optimizer:
                raise ValueError(f"{self._named(argument)} holds a {type(child).__name__} of another optimizer.")

    def _begin(self, tags: Tags, total_iters: int | None = None, last_epoch: int = -1) -> None:
        first, wanted = self.children[0], None if tags is None else set(as_names("param_group_tags", tags))
        for child in self.children:
            if child.param_group_tags is not None and set(child.param_group_tags) != wanted:
                raise ValueError(
                    f"{type(self).__name__}: its {type(child).__name__} has param_group_tags of its own, "
                    f"{child.param_group_tags}. Give them to {type(self).__name__} instead."
                )
        Scheduler.__init__(self, first.optimizer, total_iters, last_epoch, tags)
        # The children wrote into every group when they were built.
        self._found = first._found
        for group, found in zip(self.optimizer.param_groups, self._found, strict=False):
            if not self.covers(group):
                self._write(group, found)

    def value_at(self, step: int) -> float:
        return self._value_for({}, step)


class Sequential(Composite):
    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: list[Child],
        milestones: list[int] | None = None,
        last_epoch: int = -1,
        param_group_tags: Tags = None,
    ) -> None:
        """Each scheduler in turn, from its own start. The last runs on for ever.

        Args:
            schedulers: Schedulers, or functions from the optimizer to one.
            milestones: The update counts at which the next takes over: by default, the running sums of ``total_iters``.
            last_epoch: One less than the position to start from.
        """
        self._adopt(optimizer, schedulers, "schedulers")
        *leading, last = self.children
        self.milestones = self._sums(leading) if milestones is None else self._agreed(leading, milestones)
        total = None if last.total_iters is None else max(self.milestones, default=0) + last.total_iters
        self._begin(param_group_tags, total, last_epoch)

    def _sums(self, leading: list[Scheduler]) -> list[int]:
        for index, child in enumerate(leading):
            if child.total_iters is None:
                raise ValueError(
                    f"{self._named('schedulers')}[{index}], a {type(child).__name__}, has no total_iters, so the next "
                    "would never start. Give it total_iters if it takes them, or else give milestones."
                )
        return list(itertools.accumulate(child.total_iters or 0 for child in leading))

    def _agreed(self, leading: list[Scheduler], milestones: list[int]) -> list[int]:
        name = self._named("milestones")
        if len(milestones) != len(leading):
            raise ValueError(f"{name} needs one entry fewer than the {len(leading) + 1} schedulers, not {milestones}.")
        spans = itertools.pairwise([0, *checked_milestones(name, milestones)])
        for index, (child, (start, end)) in enumerate(zip(leading, spans, strict=True)):
            if child.total_iters not in (None, end - start):
                raise ValueError(
                    f"{name} {milestones} give schedulers[{index}] {end - start} updates, but its total_iters is "
                    f"{child.total_iters}. Make them agree, or leave milestones out."
                )
        return list(milestones)

    def _value_for(self, group: Group, step: int) -> float:
        index = bisect.bisect_right(self.milestones, step)
        return self.children[index]._value_for(group, step - (self.milestones[index - 1] if index else 0))


class Chained(Composite):
    def __init__(self, optimizer: Optimizer, schedulers: list[Child], param_group_tags: Tags = None) -> None:
        """The first scheduler's value, times each later one's value over its own initial value.

        Args:
            schedulers: Schedulers, or functions from the optimizer to one.
        """
        self._adopt(optimizer, schedulers, "schedulers")
        for index, child in enumerate(self.children):
            if index and not child._reference():
                raise ValueError(
                    f"{self._named('schedulers')}[{index}], a {type(child).__name__}, starts at 0, and a chain divides "
                    "by that value. Put it first."
                )
        self._begin(param_group_tags)

    def _value_for(self, group: Group, step: int) -> float:
        first, *later = self.children
        ratios = (child._value_for(group, step) / child._reference() for child in later)
        return first._value_for(group, step) * math.prod(ratios)


class ScalePerParam(Composite):
    def __init__(self, optimizer: Optimizer, scheduler: Child, param_group_tags: Tags = None) -> None:
        """A scheduler's value times each group's factor: ``adjust_learning_rate``, or for decay ``adjust_val``.

        Args:
            scheduler: A scheduler, or a function from the optimizer to one.
            param_group_tags: By default, those of that scheduler.
        """
        self._adopt(optimizer, [scheduler], "scheduler")
        (child,) = self.children
        tags = child.param_group_tags if param_group_tags is None else param_group_tags
        self._begin(tags, child.total_iters, child.last_epoch - 1)

    def _value_for(self, group: Group, step: int) -> float:
        factor: float = group.get(self._factor_key, 1.0)
        return self.children[0]._value_for(group, step) * factor
