"""Splits the in-place operations by which gradients are accumulated, unscaled and clipped."""

from collections.abc import Iterator
from typing import Any

import torch

from lightning_wse.streaming._sizes import MIB
from lightning_wse.streaming._tensors import flatten, is_dense, map_tensors, tensors_in
from lightning_wse.streaming._torch import OpOverload

aten = torch.ops.aten

# The pager keeps a piece of each argument resident until the operation is over, whatever the budget.
PIECE = 2 * MIB

_BY_ELEMENT = {
    aten.add_,
    aten.mul_,
    aten.div_,
    aten.clamp_,
    aten._foreach_mul_,
    aten._foreach_clamp_min_,
    aten._foreach_clamp_max_,
    aten._amp_foreach_non_finite_check_and_unscale_,
}


def splits(func: OpOverload, args: tuple[Any, ...]) -> bool:
    """Whether the same stretch of memory means the same elements in every argument that is not a single number."""
    if func.overloadpacket not in _BY_ELEMENT:
        return False
    first, *others = tensors_in(args)
    arrays = [each for each in others if each.numel() > 1]
    alike = all(not each.is_sparse and (each.shape, each.stride()) == (first.shape, first.stride()) for each in arrays)
    return alike and is_dense(first)


def split(args: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    first = next(tensors_in(args))
    length = PIECE // first.itemsize
    for start in range(0, first.numel(), length):
        yield _part(args, slice(start, start + length))


def _part(args: tuple[Any, ...], part: slice) -> tuple[Any, ...]:
    return map_tensors(lambda each: flatten(each)[part] if each.numel() > 1 else each.reshape(()), args)
