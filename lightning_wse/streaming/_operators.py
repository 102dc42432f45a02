"""What an ATen operator's schema says about it."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_wse.streaming import _torch
from lightning_wse.streaming._tensors import tensors_in
from lightning_wse.streaming._torch import OpOverload

# These look at a tensor's shape or storage, never at its values.
_BLIND = frozenset({"set_", "_unsafe_view", "is_pinned", "is_same_size", "_has_compatible_shallow_copy_type"})
COPIES = {torch.ops.aten.clone.default, torch.ops.aten._to_copy.default}
SHAPED_LIKE = {torch.ops.aten.empty_like, torch.ops.aten.zeros_like, torch.ops.aten.ones_like, torch.ops.aten.full_like}
_SCALINGS = {torch.ops.aten.mul_.Tensor, torch.ops.aten._foreach_mul_.Tensor}
_PLACEMENT = ("dtype", "layout", "device", "pin_memory")


@functools.cache
def is_blind(func: OpOverload) -> bool:
    return func.is_view or torch.Tag.inplace_view in func.tags or func.overloadpacket.__name__ in _BLIND


@functools.cache
def written_arguments(func: OpOverload) -> tuple[tuple[int, str], ...]:
    return tuple(
        (index, argument.name)
        for index, argument in enumerate(_torch.arguments(func))
        if argument.alias_info is not None and argument.alias_info.is_write
    )


def declared_writes(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for index, name in written_arguments(func):
        yield from tensors_in(args[index] if index < len(args) else kwargs.get(name))


def undeclared_writes(func: OpOverload, args: tuple[Any, ...]) -> Iterator[Tensor]:
    """What an operation may write without saying so in its schema."""
    if func.namespace == "c10d":
        yield from tensors_in(args)
    elif "batch_norm" in func.__name__ and "backward" not in func.__name__:
        yield from tensors_in(args[3:5])


def scales_by_one(func: OpOverload, args: tuple[Any, ...]) -> bool:
    """As clipping does whenever the norm is within its bound."""
    if func not in _SCALINGS:
        return False
    targets, factor = args
    if not (isinstance(factor, Tensor) and factor.is_cpu and not factor.dim() and factor.is_floating_point()):
        return False
    return all(each.is_floating_point() for each in tensors_in(targets)) and factor.item() == 1


@functools.cache
def is_listwise(func: OpOverload) -> bool:
    """Whether the operation treats each position of its lists separately, and returns one list or nothing."""
    name = func.overloadpacket.__name__
    in_place = name.endswith("_") and name.startswith(("_amp_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd"))
    unsplittable = any(
        argument.is_out or (argument.name == "scalars" and str(argument.type) == "Tensor")
        for argument in _torch.arguments(func)
    )
    return (in_place or name.startswith("_foreach_")) and not unsplittable


@functools.cache
def writing_twin(func: OpOverload) -> tuple[OpOverload, str] | None:
    """The overload that writes the same single result into a given tensor, and that argument's name."""

    def inputs(overload: OpOverload) -> list[tuple[str, str]]:
        arguments = _torch.arguments(overload)
        return [(each.name, str(each.type)) for each in arguments if not each.is_out and each.name not in _PLACEMENT]

    if any(argument.alias_info is not None for argument in _torch.arguments(func)):
        return None
    for name in func.overloadpacket.overloads():
        twin = getattr(func.overloadpacket, name)
        outputs = [argument.name for argument in _torch.arguments(twin) if argument.is_out]
        if len(outputs) == 1 and inputs(twin) == inputs(func):
            return twin, outputs[0]
    return None


def run_into(result: Tensor, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Run a copy, or an operator that has a writing twin, with ``result`` as its output."""
    if func in COPIES:
        return result.copy_(args[0])
    twin, name = writing_twin(func)  # type: ignore[misc]
    twin(*args, **{key: value for key, value in kwargs.items() if key not in _PLACEMENT}, **{name: result})
    return result
