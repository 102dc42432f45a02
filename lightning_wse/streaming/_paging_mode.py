"""Tells the pager about every operation on the store, wherever in the user's code it comes from."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_wse.streaming import _lookups, _operators, _pieces, _torch
from lightning_wse.streaming._buffers import Buffers
from lightning_wse.streaming._derived import Derived
from lightning_wse.streaming._outputs import Outputs
from lightning_wse.streaming._pager import READ_AHEAD, Pager
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import tensors_in
from lightning_wse.streaming._torch import OpOverload, TorchDispatchMode

_COPY = torch.ops.aten.copy_.default
# The operations by which weights are loaded, and which argument each reads.
_COPY_SOURCES = dict.fromkeys(_operators.COPIES, 0) | {_COPY: 1}
_PIECE = 2**22  # Elements.


class PagingMode(TorchDispatchMode):
    """Sits below autograd, so that it sees forward, backward, clipping and the user's hooks alike."""

    supports_higher_order_operators = True

    def __init__(self, store: Store, pager: Pager, buffers: Buffers) -> None:
        super().__init__()
        self._store = store
        self._pager = pager
        self._buffers = buffers
        self._outputs = Outputs(store, pager)
        self._derived = Derived(store, pager)
        self._owner = os.getpid()
        self._entered = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if self._entered:
            yield
            return
        self._entered = True
        try:
            with self:
                yield
        finally:
            self._entered = False

    @contextlib.contextmanager
    def births(self, enabled: bool = True) -> Iterator[None]:
        """Copies of the store's tensors, and very large new ones, are made in the store meanwhile."""
        previous, self._outputs.births = self._outputs.births, enabled
        try:
            yield
        finally:
            self._outputs.births = previous

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if types and _torch.has_wrapper(types):
            return NotImplemented
        kwargs = kwargs or {}
        with _torch.without_function_modes():
            # A forked DataLoader worker inherits the mode, but not the threads that its locks may be waiting for.
            if types or not isinstance(func, OpOverload) or _operators.is_blind(func) or os.getpid() != self._owner:
                return func(*args, **kwargs)
            if not (self._outputs.births and func in _COPY_SOURCES):
                return self._run(func, args, kwargs)
            if func is _COPY and self._loads_in_pieces(*args[:2]):
                # A thread that sweeps behind one long copy falls behind on a busy machine.
                for pair in zip(*(each.view(-1).split(_PIECE) for each in args[:2]), strict=True):
                    self._load(func, pair, {})
                return args[0]
            return self._load(func, args, kwargs)

    def _loads_in_pieces(self, target: Tensor, source: Any) -> bool:
        large = isinstance(source, Tensor) and source.numel() > _PIECE and self._store.is_mapped_elsewhere(source)
        alike = large and self._store.holds(target) and target.shape == source.shape
        return alike and target.is_contiguous() and source.is_contiguous()

    def _load(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._run(func, args, kwargs)
        self._store.page_out(args[_COPY_SOURCES[func]])
        self._pager.heap.check()
        return result

    def _run(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._pager.norms is not None:
            self._pager.norms.forget(_operators.undeclared_writes(func, args))
        if func in _lookups.HANDLERS:
            result = _lookups.HANDLERS[func](self._store, self._pager, *args, **kwargs)
            if result is not None:
                return result
        tensors = list(tensors_in((args, kwargs)))
        if func is torch.ops.aten.copy_.default and len(tensors) == 2:
            self._derived.before_copy(*tensors)
        if not self._derived.covers(func, tensors):
            return self._compute(func, args, kwargs, tensors, derived=False)
        result = self._compute(func, args, kwargs, tensors, derived=True)
        self._derived.add(result)
        return result

    def _compute(
        self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor], derived: bool
    ) -> Any:
        def run() -> Any:
            # A reused buffer outlives its tensor, so it would not show when a derived result has been dropped.
            return func(*args, **kwargs) if derived else self._buffers.run(func, args, kwargs, tensors)

        stored = [tensor for tensor in tensors if self._store.holds(tensor)]
        result = self._outputs.produce(func, args, kwargs, stored, always=derived and self._derived.overflows())
        if result is not None:
            return result
        if not stored:
            return run()
        # Writing the same values again would send every gradient to the disk a second time.
        if _operators.scales_by_one(func, args):
            return args[0] if isinstance(args[0], Tensor) else None
        targets = set(map(id, _operators.declared_writes(func, args, kwargs)))
        read = [tensor for tensor in stored if id(tensor) not in targets]
        written = [tensor for tensor in stored if id(tensor) in targets]
        listwise = _operators.is_listwise(func)
        if self._pager.use(read, written, learn=not listwise):
            with self._pager.writing(written):
                return run()
        if listwise and len(args[0]) > 1:
            return self._one_by_one(func, args, kwargs)
        # Norms can be taken only from what stays resident for a moment.
        if self._pager.norms is not None and self._pager.sweeps_behind(stored) and _pieces.splits(func, args):
            for piece in _pieces.split(args):
                self._compute(func, piece, kwargs, list(tensors_in(piece)), derived=False)
            return None if listwise else args[0]
        with self._pager.sweeping(read, written):
            return func(*args, **kwargs)

    def _one_by_one(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor] | None:
        """Run an operation over lists, such as the norms of all gradients, as its CPU kernel does: item by item."""
        count = len(args[0])

        def item(index: int) -> tuple[Any, ...]:
            return tuple([arg[index]] if isinstance(arg, (list, tuple)) and len(arg) == count else arg for arg in args)

        results: list[Tensor] = []
        sizes = [tensor.numel() * tensor.itemsize for tensor in args[0]]
        for index in self._pager.reading_ahead(sizes, lambda at: tensors_in(item(at)), READ_AHEAD):
            results += self._run(func, item(index), kwargs) or ()
        return results or None
