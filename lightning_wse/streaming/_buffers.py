"""Gives large results memory that has been used before.

Streaming frees activations and gradients early. glibc then hands out fresh pages for the next ones, and faulting those
in takes a fifth of a step.
"""

import functools
import sys
import threading
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from lightning_wse.streaming import _operators, _torch
from lightning_wse.streaming._sizes import KIB
from lightning_wse.streaming._tensors import Layout, is_plain
from lightning_wse.streaming._torch import OpOverload

aten = torch.ops.aten

_NOT_POINTWISE = {
    aten.mm,
    aten.addmm,
    aten.bmm,
    aten.cat,
    aten._softmax,
    aten._softmax_backward_data,
    aten._log_softmax,
    aten._log_softmax_backward_data,
    aten.nll_loss_backward,
}
_SMALLEST = 512 * KIB
_MOST_LAYOUTS = 10_000


class Buffers:
    """The buffers are torch's ordinary storages, so user code may do anything with a result."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._pool: dict[int, list[torch.UntypedStorage]] = {}
        self._layouts: dict[Hashable, Layout | None] = {}
        self._lock = threading.Lock()

    def run(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        if not (_can_write(func) and any(_is_large(tensor) for tensor in tensors) and all(map(_is_usual, tensors))):
            return func(*args, **kwargs)
        # The first call with these shapes shows what the result looks like.
        key = func, describe(args), describe(tuple(kwargs.items()))
        if key not in self._layouts:
            if len(self._layouts) > _MOST_LAYOUTS:
                self._layouts.clear()
            result = func(*args, **kwargs)
            reusable = _is_usual(result) and _is_large(result) and not kwargs.get("pin_memory")
            self._layouts[key] = Layout.of(result) if reusable else None
            return result
        layout = self._layouts[key]
        with self._lock:
            storage = None if layout is None else self._take(layout.nbytes)
        if layout is None or storage is None:
            return func(*args, **kwargs)
        return _operators.run_into(layout.view(storage), func, args, kwargs)

    def _take(self, nbytes: int) -> torch.UntypedStorage | None:
        storages = self._pool.setdefault(nbytes, [])
        for index in reversed(range(len(storages))):
            # One that was resized, shared or moved into MemoryX is no longer the pool's.
            if not storages[index].resizable() or storages[index].nbytes() != nbytes:
                del storages[index]
            elif _is_idle(storages, index):
                return storages[index]
        if self._size() + nbytes > self._limit:
            self._drop_idle(nbytes)
        if self._size() + nbytes > self._limit:
            return None
        self._pool.setdefault(nbytes, []).append(torch.UntypedStorage(nbytes, device="cpu"))
        return self._pool[nbytes][-1]

    def _size(self) -> int:
        return sum(nbytes * len(storages) for nbytes, storages in self._pool.items())

    def _drop_idle(self, needed: int) -> None:
        excess = self._size() + needed - self._limit
        for nbytes, storages in list(self._pool.items()):
            for index in reversed(range(len(storages))):
                if excess > 0 and _is_idle(storages, index):
                    del storages[index]
                    excess -= nbytes
            if not storages:
                del self._pool[nbytes]

    def clear(self) -> None:
        self._pool.clear()


def _references(storages: list[torch.UntypedStorage], index: int) -> int:
    return sys.getrefcount(storages[index])


_IDLE_REFERENCES = _references([torch.UntypedStorage(0, device="cpu")], 0)


def _is_idle(storages: list[torch.UntypedStorage], index: int) -> bool:
    """No tensor views it, and nobody holds the storage itself, as ``torch.save`` does."""
    return _torch.holders(storages[index]) == 0 and _references(storages, index) == _IDLE_REFERENCES


@functools.cache
def _can_write(func: OpOverload) -> bool:
    if func in _operators.COPIES:
        return True
    twin = _operators.writing_twin(func)
    # A generated twin only copies the usual result.
    direct = twin is not None and torch.Tag.generated not in twin[0].tags
    return direct and (func.overloadpacket in _NOT_POINTWISE or torch.Tag.pointwise in func.tags)


def _is_large(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.itemsize >= _SMALLEST


def _is_usual(tensor: Tensor) -> bool:
    return tensor.is_cpu and is_plain(tensor)


def describe(values: Any) -> tuple[Any, ...]:
    """Everything about the arguments that can bear on the result's layout."""
    if isinstance(values, Tensor):
        return values.dtype, values.shape, values.stride()
    if isinstance(values, (list, tuple)):
        return tuple(map(describe, values))
    return (float, torch.get_default_dtype()) if isinstance(values, float) else (type(values), values)
