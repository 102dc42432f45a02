"""Runs the user's own optimizer over MemoryX, a few megabytes at a time where that gives the same result."""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from lightning_wse.streaming import _torch
from lightning_wse.streaming._compact import live_gradient, stored
from lightning_wse.streaming._pager import READ_AHEAD, Pager
from lightning_wse.streaming._pattern import patterns
from lightning_wse.streaming._sizes import KIB, MIB
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import Layout, flatten, is_dense, tensors_in
from lightning_wse.streaming._trace import Trace

# Exact classes only: a subclass may look at all the parameters at once.
_BY_ELEMENT: set[type] = {
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.Adamax,
    optim.AdamW,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
}
_BY_PARAMETER: set[type] = {optim.Adafactor, optim.Muon, optim.SparseAdam}
# A piece of each of a parameter's tensors, and the update's temporaries, then fit in the processor's cache.
_PIECE = 2 * MIB
_MOST_HELD = 4  # Pieces that are paged in together.

State = dict[str, Any]
Group = dict[str, Any]
_Class = TypeVar("_Class", bound=type[Optimizer])


def by_element(cls: _Class) -> _Class:
    """Declare that this class updates each element from that element's own gradient and state alone."""
    _BY_ELEMENT.add(cls)
    return cls


def by_parameter(cls: _Class) -> _Class:
    """Declare that this class updates each parameter without looking at another."""
    _BY_PARAMETER.add(cls)
    return cls


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def steps_in_pieces(optimizer: Optimizer) -> bool:
    known = type(optimizer) in _BY_ELEMENT | _BY_PARAMETER
    return known and not optimizer.defaults.get("differentiable") and not _torch.has_replaced_step(optimizer)


def needed_whole(optimizers: Iterable[Optimizer]) -> set[int]:
    """The ids of the weights whose optimizers cannot be shown the live entries alone."""
    others = (each for each in optimizers if not (steps_in_pieces(each) and type(each) in _BY_ELEMENT))
    return {id(parameter) for each in others for parameter in parameters_of(each)}


def adopt_state(optimizer: Optimizer, parameters: Iterable[Any], store: Store, pager: Pager) -> None:
    """Move in the state of MemoryX's parameters. Scalars such as step counts stay where torch put them."""
    states = [optimizer.state.get(each) for each in parameters if isinstance(each, Tensor) and store.holds(each)]
    store.adopt((tensor for tensor in tensors_in(states) if tensor.dim()), pager.copy)


class PiecewiseUpdate:
    """Shows the optimizer a part of its parameters and state at a time, and lets it step."""

    def __init__(self, optimizer: Optimizer, store: Store, pager: Pager, trace: Trace) -> None:
        self._optimizer = optimizer
        self._trace = trace
        self._store = store
        self._pager = pager
        self._step: Callable[[], Any] = _torch.bare_step(optimizer)

    @property
    def _piece_bytes(self) -> int:
        return min(_PIECE, max(self._pager.capacity_bytes // 8, 16 * KIB)) if self._store.on_disk else _PIECE

    def run(self, skipped: Container[int] = ()) -> None:
        """Step every parameter but those whose ids are ``skipped``."""
        batches = list(self._batches(skipped))
        sizes = [nbytes for _, _, nbytes in batches]
        for index in self._pager.reading_ahead(sizes, lambda at: self._tensors(batches[at][1]), READ_AHEAD // 4):
            group, parameters, nbytes = batches[index]
            with self._trace.span("update", parameters[0]):
                if parameters[0] in patterns:
                    self._step_live(group, parameters[0])
                elif nbytes > self._piece_bytes and self._splits(parameters[0]):
                    self._step_in_slices(group, parameters[0])
                else:
                    self._step_whole(group, parameters)

    def _batches(self, skipped: Container[int]) -> Iterator[tuple[Group, list[Tensor], int]]:
        """Small parameters together, and each large one alone."""
        layer_of = self._trace.layer_of
        for group in self._optimizer.param_groups:
            batch: list[Tensor] = []
            nbytes = 0
            for parameter in group["params"]:
                if parameter.grad is None or id(parameter) in skipped:
                    continue
                size = parameter.numel() * parameter.itemsize
                if parameter in patterns:
                    yield group, [parameter], size
                    continue
                if batch and (nbytes + size > self._piece_bytes or layer_of(parameter) != layer_of(batch[0])):
                    yield group, batch, nbytes
                    batch, nbytes = [], 0
                batch.append(parameter)
                nbytes += size
            if batch:
                yield group, batch, nbytes

    def _tensors(self, parameters: list[Tensor]) -> list[Tensor]:
        found = tensors_in([(each, each.grad, self._optimizer.state.get(each)) for each in parameters])
        return list(map(stored, found))

    def _splits(self, parameter: Tensor) -> bool:
        """Whether the same stretch of memory means the same elements in the weight, its gradient and its state."""
        if type(self._optimizer) not in _BY_ELEMENT or not self._store.holds(parameter) or not is_dense(parameter):
            return False
        return all(
            self._store.holds(tensor) and (tensor.shape, tensor.stride()) == (parameter.shape, parameter.stride())
            for tensor in self._tensors([parameter])
            if tensor.dim()
        )

    def _step_whole(self, group: Group, parameters: list[Tensor]) -> None:
        with self._showing([group | {"params": parameters}], self._optimizer.state):
            self._step()
        adopt_state(self._optimizer, parameters, self._store, self._pager)

    def _step_live(self, group: Group, parameter: Tensor) -> None:
        """The live entries stand in for the weight, so its state has only those."""
        pattern, state = patterns[parameter], self._optimizer.state[parameter]
        pattern.compact_state(state)
        live = pattern.gather(parameter)
        live.grad = live_gradient(parameter)
        with self._showing([group], {live: state}):
            if live.nbytes > self._piece_bytes and self._splits(live):
                self._step_in_slices(group, live)
            else:
                self._step_whole(group, [live])
        try:
            parameter.detach().zero_()  # Other code may have written to the pruned entries.
        finally:
            pattern.scatter(parameter, live)

    def _step_in_slices(self, group: Group, parameter: Tensor) -> None:
        assert parameter.grad is not None
        before: State = dict(self._optimizer.state.get(parameter, {}))
        after: State = {}
        # The pager is told directly, which is far cheaper than watching each operation.
        with _torch.unobserved():
            weights, gradients = flatten(parameter), flatten(parameter.grad)
            arrays = {name: flatten(value) for name, value in before.items() if is_array(value)}
            length = self._piece_bytes // parameter.itemsize // 64 * 64
            # Paging costs less in longer stretches than those that suit the processor's cache.
            stride = length * max(min(self._pager.capacity_bytes // 12 // self._piece_bytes, _MOST_HELD), 1)
            for first in range(0, len(weights), stride):
                read, *written = (each[first : first + stride] for each in (gradients, weights, *arrays.values()))
                with self._pager.holding([read], written, learn=False):
                    for start in range(first, first + len(read), length):
                        part = slice(start, start + length)
                        piece = weights[part]
                        piece.grad = gradients[part]
                        # Every slice advances its own copy of the step count.
                        state = {key: arrays[key][part] if key in arrays else _copy(old) for key, old in before.items()}
                        with self._showing([group | {"params": [piece]}], {piece: state}):
                            self._step()
                        self._collect(parameter, part, state, before, after)
        if after:
            self._optimizer.state[parameter].update(after)

    def _collect(self, parameter: Tensor, part: slice, state: State, before: State, after: State) -> None:
        """Gather one slice's state into the whole parameter's."""
        for name, value in state.items():
            if not is_array(value):
                after[name] = value
                continue
            if name not in after:
                layout = Layout.like(parameter)._replace(dtype=value.dtype)
                after[name] = before[name] if is_array(before.get(name)) else self._store.empty(layout)
            if not self._store.holds(value):
                self._pager.copy(flatten(after[name])[part], value)

    @contextlib.contextmanager
    def _showing(self, groups: list[Group], state: Any) -> Iterator[None]:
        optimizer = self._optimizer
        whole = optimizer.param_groups, optimizer.state
        optimizer.param_groups, optimizer.state = groups, state
        try:
            yield
        finally:
            optimizer.param_groups, optimizer.state = whole


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _copy(value: Any) -> Any:
    return torch.clone(value) if isinstance(value, Tensor) else value
