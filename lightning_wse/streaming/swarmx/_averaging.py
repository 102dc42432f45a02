"""Replaces gradients by their mean over the ranks, through one small buffer."""

import contextlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_wse.streaming._compact import Compact, live_gradient
from lightning_wse.streaming._link import Link
from lightning_wse.streaming._pager import Pager
from lightning_wse.streaming._pattern import patterns
from lightning_wse.streaming._sizes import MIB
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import Layout, flatten
from lightning_wse.streaming.swarmx._groups import Group

_BUCKET = 16 * MIB

Bucket = list[Tensor]


def buckets_of(parameters: Sequence[Tensor]) -> list[Bucket]:
    """Neighbours of one dtype together, and each large parameter alone."""
    buckets: list[Bucket] = []
    room = 0
    for parameter in parameters:
        if parameter.nbytes > room or parameter.dtype != buckets[-1][0].dtype:
            buckets.append([])
            room = _BUCKET
        buckets[-1].append(parameter)
        room -= parameter.nbytes
    return buckets


def _length(parameter: Tensor) -> int:
    """Of a sparse weight, only the live entries travel."""
    return len(patterns[parameter]) if parameter in patterns else parameter.numel()


class Averager:
    def __init__(self, group: Group, store: Store, pager: Pager, link: Link | None) -> None:
        self._group = group
        self._store = store
        self._pager = pager
        self._link = link
        on_device = link is not None and dist.get_backend(group.handle) == "nccl"
        self._device = link.device if link is not None and on_device else torch.device("cpu")
        self._stream = torch.cuda.Stream(self._device) if on_device else None
        self._buffer = torch.empty(0, dtype=torch.uint8)

    @torch.no_grad()
    def average(self, bucket: Bucket, used: list[bool]) -> None:
        """A gradient that no rank has ``used`` stays as it is. One that only others have used is made here."""
        if self._link is not None:
            self._link.settle()
        dtype = bucket[0].dtype
        gradients = [self._flat_gradient(parameter) for parameter in bucket]
        made: set[int] = set()
        length = _BUCKET // dtype.itemsize
        with contextlib.nullcontext() if self._stream is None else self._stream:
            for start in range(0, max(map(_length, bucket)), length):
                sizes = [min(_length(parameter) - start, length) for parameter in bucket]
                buffer = self._staging(sum(sizes) + len(bucket), dtype)
                *slots, users = buffer.split([*sizes, len(bucket)])
                users.copy_(torch.tensor(used))
                for index, (slot, gradient) in enumerate(zip(slots, gradients, strict=True)):
                    if gradient is None or index in made:
                        slot.zero_()
                    else:
                        self._copy(slot, gradient[start : start + length])
                # Before the sum, as DDP has it, so that half precision does not overflow.
                buffer[: sum(sizes)].mul_(1 / self._group.size)
                dist.all_reduce(buffer, group=self._group.handle)
                for index in (index for index, count in enumerate(users.tolist()) if count):
                    gradient = gradients[index]
                    if gradient is None:
                        gradient = gradients[index] = self._new_gradient(bucket[index])
                        made.add(index)
                    self._copy(gradient[start : start + length], slots[index])

    def _new_gradient(self, parameter: Tensor) -> Tensor:
        if parameter not in patterns:
            parameter.grad = self._store.empty(Layout.like(parameter))
            return flatten(parameter.grad)
        values = self._store.empty(Layout(parameter.dtype, (_length(parameter),), (1,)))
        parameter.grad = Compact.of(patterns[parameter], values)
        return values

    def _flat_gradient(self, parameter: Tensor) -> Tensor | None:
        """In the parameter's order of memory, which is the same on every rank."""
        if parameter in patterns:
            return live_gradient(parameter)
        gradient, layout = parameter.grad, Layout.like(parameter)
        if gradient is None:
            return None
        if gradient.is_sparse:
            raise RuntimeError(
                f"A weight of shape {tuple(parameter.shape)} got a sparse gradient. With several ranks, that is "
                "possible only for the weight of an Embedding or EmbeddingBag module with sparse=True."
            )
        if gradient.stride() != layout.stride:
            home = self._store.empty(layout)
            self._pager.copy(home, gradient)
            gradient.data = home
        return flatten(gradient)

    def _staging(self, length: int, dtype: torch.dtype) -> Tensor:
        nbytes = length * dtype.itemsize
        if len(self._buffer) < nbytes:
            self._buffer = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        return self._buffer[:nbytes].view(dtype)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        read, written = ([each] if self._store.holds(each) else [] for each in (source, target))
        with self._pager.holding(read, written, learn=False):
            target.copy_(source)

    @torch.no_grad()
    def average_alone(self, parameter: Tensor, everyone: Group) -> None:
        """For a sparse gradient, or that of a tensor subclass."""
        gradient = parameter.grad
        reports = everyone.gather((gradient is not None, gradient is not None and not gradient.is_sparse))
        if not any(used for used, _ in reports):
            return
        if any(dense for _, dense in reports):
            total = torch.zeros(parameter.shape, dtype=parameter.dtype) if gradient is None else gradient.to_dense()
            total = total.cpu().contiguous()
        elif gradient is None:
            rows, values = torch.empty(1, 0, dtype=torch.long), parameter.new_empty(0, *parameter.shape[1:])
            total = torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=False)
        else:
            total = gradient
        total = total / everyone.size
        dist.all_reduce(total, group=everyone.handle)
        parameter.grad = total.to(parameter.device)
