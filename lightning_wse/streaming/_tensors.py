"""Tensors as ranges of bytes."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_wse.streaming._torch import unobserved

Span = tuple[int, int]  # The addresses of the first byte and of the one after the last.


class Layout(NamedTuple):
    """How a tensor lies in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    @classmethod
    def like(cls, tensor: Tensor) -> "Layout":
        """The layout that ``torch.empty_like`` would choose."""
        if is_dense(tensor):
            return cls(tensor.dtype, tensor.shape, tensor.stride())
        with unobserved():
            return cls.of(torch.empty_like(tensor, device="meta"))

    @property
    def nbytes(self) -> int:
        """From the first element to the last, gaps included."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.stride, strict=True))
        return (last + 1) * self.dtype.itemsize

    def view(self, storage: torch.UntypedStorage) -> Tensor:
        with unobserved():
            tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
            return tensor.set_(storage, self.offset, self.shape, self.stride)


def is_plain(tensor: Tensor) -> bool:
    """Whether a storage and a ``Layout`` say everything about the tensor's values."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and address_of(tensor) != 0
    )


def address_of(tensor: Tensor) -> int:
    """0 for a tensor with no memory of its own."""
    try:
        return tensor.data_ptr()
    except (RuntimeError, ValueError):
        return 0


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill their span, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def span_of(tensor: Tensor) -> Span:
    start = tensor.data_ptr()
    return start, start + (tensor.nbytes if tensor.is_contiguous() else Layout.of(tensor).nbytes)


def flatten(tensor: Tensor) -> Tensor:
    """A view of the tensor's span, in the order of memory."""
    start, end = span_of(tensor)
    with unobserved():
        return tensor.detach().as_strided(((end - start) // tensor.itemsize,), (1,))


def as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return Layout(torch.uint8, (storage.nbytes(),), (1,)).view(storage)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, Tensor):
                yield item
            elif isinstance(item, (list, tuple, dict)):
                yield from tensors_in(item)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if next(tensors_in(value), None) is None:
        return value
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    items = [map_tensors(function, item) for item in value]
    return items if isinstance(value, list) else tuple(items)
