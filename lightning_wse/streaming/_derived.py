"""Notices user code that keeps a second set of weights, such as a moving average or the best state so far."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_wse.streaming import _operators, _torch
from lightning_wse.streaming._pager import Pager
from lightning_wse.streaming._sizes import KIB
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import address_of, is_plain
from lightning_wse.streaming._torch import OpOverload

aten = torch.ops.aten

_SMALLEST = 64 * KIB

# A callback keeps its copies from one run to the next, and so from one store to the next.
_known: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


def remember(tensor: Tensor) -> None:
    _known.add(tensor.untyped_storage())


def bytes_of_copies(weights: Sequence[Tensor], store: Store) -> int:
    copies = set(_known) - {weight.untyped_storage() for weight in weights if is_plain(weight)}
    return sum(storage.nbytes() for storage in copies if store.segment_at(storage.data_ptr()) is not None)


class Derived:
    """Results made element by element from the weights, or from other such results, and from nothing else.

    Most are temporaries, which are cheapest on the heap. Once those alive there pass an allowance, new ones are born
    in the store. None is ever moved, because another thread may be reading it.
    """

    def __init__(self, store: Store, pager: Pager) -> None:
        self._store = store
        self._pager = pager
        self._on_heap: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def overflows(self) -> bool:
        # What the engine has adopted meanwhile is a weight, a gradient or optimizer state.
        adopted = [storage for storage in self._on_heap if self._store.segment_at(storage.data_ptr()) is not None]
        self._on_heap.difference_update(adopted)
        _known.difference_update(adopted)
        return sum(storage.nbytes() for storage in self._on_heap) > self._pager.capacity_bytes // 4

    def covers(self, func: OpOverload, tensors: Sequence[Tensor]) -> bool:
        """Whether the operation's result is one of these."""
        if not (tensors and self._store.on_disk and _is_by_element(func)):
            return False
        # Autocast's casts are activations: autograd holds them, and they move with the others.
        if func is aten._to_copy.default and isinstance(tensors[0], torch.nn.Parameter):
            return False
        arrays = [tensor for tensor in tensors if tensor.dim()]
        return all(map(self._is_source, arrays)) and any(tensor.nbytes >= _SMALLEST for tensor in arrays)

    def _is_source(self, tensor: Tensor) -> bool:
        if tensor.is_nested or not address_of(tensor):
            return False
        storage = tensor.untyped_storage()
        return storage in _known or storage.data_ptr() in self._pager.weights

    def add(self, result: Any) -> None:
        if isinstance(result, Tensor) and result.is_cpu and is_plain(result):
            remember(result)
            if not self._store.holds(result):
                self._on_heap.add(result.untyped_storage())

    def before_copy(self, target: Tensor, source: Tensor) -> None:
        """``deepcopy`` of a tensor makes a bare storage, and then fills it with the bytes of the original."""
        if not (target.dtype is source.dtype is torch.uint8 and self.covers(aten.clone.default, [source])):
            return
        storage = target.untyped_storage()
        # One holder is the target, and the other is torch's handle on the storage.
        bare = target.is_cpu and storage.resizable() and _torch.holders(storage) <= 2 and not target.is_pinned()
        if bare and storage.nbytes() == source.nbytes and not self._store.holds(target):
            if self.overflows():
                _torch.swap_memory(storage, self._store.allocate(storage.nbytes()))
            self.add(target)


@functools.cache
def _is_by_element(func: OpOverload) -> bool:
    if func in _operators.COPIES or func.overloadpacket in _operators.SHAPED_LIKE:
        return True
    return torch.Tag.pointwise in func.tags and _operators.writing_twin(func) is not None
