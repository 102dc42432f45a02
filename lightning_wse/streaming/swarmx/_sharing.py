"""Keeps one copy of the weights and optimizer state on each node, and splits the update among its ranks."""

import collections
import dataclasses
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_wse.streaming import _torch
from lightning_wse.streaming._optimizer import is_array, parameters_of
from lightning_wse.streaming._tensors import is_plain
from lightning_wse.streaming.swarmx._groups import Group
from lightning_wse.streaming.swarmx._loans import Loans, Place
from lightning_wse.streaming.swarmx._owners import Owners
from lightning_wse.streaming.swarmx._write_guard import WriteGuard

_WEIGHT = (-1, "")


@dataclasses.dataclass
class _Unit:
    """A weight and its optimizer state, which the ranks share together or not at all."""

    parameter: Tensor
    owner: int
    tensors: dict[tuple[int, str], Tensor]  # By optimizer and name.
    storages: dict[tuple[int, str], "weakref.ref[torch.UntypedStorage]"]  # ``.data = ...`` changes these alone.


class _Scalar(NamedTuple):
    """Pickling a tensor takes a hundred times as long."""

    value: Any
    dtype: torch.dtype


class Sharing:
    """Each method is collective within the node.

    Note [Shared memory]: shared bytes change only inside ``update``, between two exchanges that every rank takes part
    in. At all other times a rank may read them, or copy them for itself, without asking.
    """

    def __init__(self, node: Group, loans: Loans, guard: WriteGuard) -> None:
        self.owners = Owners(node.size)
        self._node = node
        self._loans = loans
        self._guard = guard
        self._shared: dict[int, _Unit] = {}  # As last agreed, by position among the parameters.

    def reconcile(
        self, parameters: Sequence[Tensor], optimizers: Sequence[Optimizer], diverging: Container[int] = ()
    ) -> None:
        """Share whatever is the same on all ranks, unless its id is among the ``diverging`` on one of them.

        Each rank keeps its own copy of the rest, and updates that itself.
        """
        with _torch.unobserved():
            self.owners.assign(parameters, optimizers)
            units = {index: self._unit(each, optimizers) for index, each in enumerate(parameters)}
            self._shared = {index: unit for index, unit in units.items() if self._is_as_agreed(index, unit)}
            changed = units.keys() - self._shared.keys()
            unfit = {index for index in changed if not all(map(self._loans.can_cover, units[index].tensors.values()))}
            unfit |= {index for index, unit in units.items() if id(unit.parameter) in diverging}
            # Parameters on one storage would have two owners.
            users = collections.Counter(each for unit in units.values() for each in unit.storages.values())
            unfit |= {index for index, unit in units.items() if any(users[each] > 1 for each in unit.storages.values())}
            report = changed | unfit, unfit, self._loans.has_others(self._tensors())
            all_changed, all_unfit, leftovers = zip(*self._node.gather(report), strict=True)
            changed, unfit = set().union(*all_changed), set().union(*all_unfit)
            if not changed and not any(leftovers):
                return
            self._shared = {index: unit for index, unit in units.items() if index not in changed}
            self._share({index: units[index] for index in sorted(changed - unfit)}, optimizers)
            self._loans.end_others(self._tensors())
            self._node.gather(None)
            self._loans.reclaim()

    def _unit(self, parameter: Tensor, optimizers: Sequence[Optimizer]) -> _Unit:
        tensors = {_WEIGHT: parameter}
        for number, optimizer in enumerate(optimizers):
            state = optimizer.state.get(parameter, {})
            tensors |= {(number, name): value for name, value in state.items() if is_array(value)}
        storages = {key: weakref.ref(each.untyped_storage()) for key, each in tensors.items() if is_plain(each)}
        return _Unit(parameter, self.owners[parameter], tensors, storages)

    def _is_as_agreed(self, index: int, unit: _Unit) -> bool:
        agreed = self._shared.get(index)
        return (
            agreed is not None
            and agreed.parameter is unit.parameter
            and agreed.storages == unit.storages
            and all(map(self._loans.covers, unit.tensors.values()))
        )

    def _tensors(self) -> list[Tensor]:
        return [tensor for unit in self._shared.values() for tensor in unit.tensors.values()]

    def _share(self, units: dict[int, _Unit], optimizers: Sequence[Optimizer]) -> None:
        mine = {index: unit for index, unit in units.items() if unit.owner == self._node.rank}
        offers = self._merged(
            {
                index: {key: self._loans.offer(each) for key, each in unit.tensors.items()}
                for index, unit in mine.items()
            }
        )
        different = {index for index in units.keys() - mine.keys() if not self._matches(units[index], offers[index])}
        for index in sorted(units.keys() - set().union(*self._node.gather(different))):
            for key, tensor in units[index].tensors.items():
                self._loans.lend(tensor) if index in mine else self._loans.borrow(tensor, offers[index][key])
            self._shared[index] = self._unit(units[index].parameter, optimizers)

    def _matches(self, unit: _Unit, offer: dict[tuple[int, str], Place]) -> bool:
        same_names = unit.tensors.keys() == offer.keys()
        return same_names and all(self._loans.matches(each, offer[key]) for key, each in unit.tensors.items())

    def _merged(self, part: dict[int, Any]) -> dict[int, Any]:
        return {index: value for each in self._node.gather(part) for index, value in each.items()}

    def update(self, optimizer: Optimizer, optimizers: Sequence[Optimizer], run: Callable[[set[int]], None]) -> None:
        """Follows ``reconcile``. ``run`` steps every parameter but those whose ids it is given."""
        with self._guard.lifted():
            run({id(unit.parameter) for unit in self._shared.values() if unit.owner != self._node.rank})
        stepped = {id(parameter) for parameter in parameters_of(optimizer) if parameter.grad is not None}
        with _torch.unobserved():
            states = {
                index: {name: self._describe(value) for name, value in optimizer.state.get(unit.parameter, {}).items()}
                for index, unit in self._shared.items()
                if unit.owner == self._node.rank and id(unit.parameter) in stepped
            }
            for index, state in self._merged(states).items():
                parameter = self._shared[index].parameter
                if index not in states:
                    self._follow(optimizer, parameter, state)
                self._shared[index] = self._unit(parameter, optimizers)

    def _describe(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or not is_plain(value):
            return value
        if not value.dim():
            return _Scalar(value.item(), value.dtype)
        place = self._loans.offer(value)
        self._loans.lend(value)
        return place

    def _follow(self, optimizer: Optimizer, parameter: Tensor, described: dict[str, Any]) -> None:
        """Leave this rank as if it had taken the step itself."""
        torch.autograd.graph.increment_version(parameter)
        for name, value in described.items():
            if isinstance(value, Place):
                earlier = optimizer.state[parameter].get(name)
                value = self._loans.borrow(earlier if is_array(earlier) else None, value)
            elif isinstance(value, _Scalar):
                value = torch.tensor(value.value, dtype=value.dtype, device="cpu")
            optimizer.state[parameter][name] = value
