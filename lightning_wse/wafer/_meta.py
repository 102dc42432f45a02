"""Runs a model on the meta device, where tensors have shapes and no values."""

import collections
import copy
import functools
import types
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_wse.streaming import _operators, _torch
from lightning_wse.streaming._buffers import describe
from lightning_wse.streaming._tensors import Layout, map_tensors, tensors_in

aten = torch.ops.aten

_LONGEST_LIST = 10_000
_MOST_RESULTS = 100_000
# torch works most meta results out in Python, which is slow, and a model repeats its layers.
_results: dict[Hashable, tuple[bool, list[Layout]]] = {}


def as_meta(tensor: Tensor) -> Tensor:
    with _torch.unobserved():
        return torch.empty_like(tensor, device="meta")


def twin_of(model: nn.Module) -> Any:
    """A copy without values or hooks. Running it leaves the model as it was."""
    made: dict[int, Any] = {}

    def twin(value: Any, is_in_helper: bool = False) -> Any:
        if id(value) in made:
            return made[id(value)]
        if isinstance(value, Tensor):
            own = as_meta(value)
            made[id(value)] = nn.Parameter(own, value.requires_grad) if isinstance(value, nn.Parameter) else own
        elif isinstance(value, nn.Module):
            fill(value, _torch.before_compilation(value), is_helper=False)
        elif isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, twin(value.__self__))
        elif isinstance(value, dict):
            made[id(value)] = mapping = copy.copy(value)
            for key, each in value.items():
                if (own := twin(each, is_in_helper)) is not each:
                    mapping[key] = own
        elif type(value) in (list, tuple, set):
            return type(value)([twin(each, is_in_helper) for each in value] if len(value) <= _LONGEST_LIST else value)
        elif isinstance(value, collections.deque):
            return copy.copy(value)
        elif not is_in_helper and _is_helper(value):
            fill(value, value, is_helper=True)
        return made.get(id(value), value)

    def fill(value: Any, source: Any, is_helper: bool) -> None:
        made[id(value)] = own = copy.copy(source)
        for name, each in list(vars(own).items()) if own is not source else ():
            if callable(each) and each is vars(source).get(name) and hasattr(type(own), name):
                del vars(own)[name]  # A wrapper around a method would call the model itself.
            else:
                vars(own)[name] = type(each)() if name.endswith("_hooks") else twin(each, is_helper)

    return twin(model)


def _is_helper(value: Any) -> bool:
    """An ordinary object, such as a running mean. What that holds in turn may be the whole Trainer, and is shared."""
    is_code = isinstance(value, (type, types.ModuleType, types.FunctionType, types.MethodType, functools.partial))
    return hasattr(value, "__dict__") and not is_code and not hasattr(type(value), "__del__")


class Valueless:
    """Stands in for the dispatcher. Code that asks for a value gets one that says that nothing is unusual."""

    def __init__(self) -> None:
        self._truth = False

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = list(tensors_in((args, kwargs)))
        if not any(each.is_meta for each in tensors):
            return func(*args, **kwargs)
        if not all(each.is_meta for each in tensors):
            args, kwargs = map_tensors(lambda each: each if each.is_meta else as_meta(each), (args, kwargs))
        if func is aten._local_scalar_dense.default:
            return self._truth if args[0].dtype is torch.bool else 1.0 if args[0].is_floating_point() else 1
        if func is aten._to_copy.default and kwargs.get("device", args[0].device).type != "meta":
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if func is aten.equal.default:
            return True
        self._truth = func.overloadpacket is aten.all or (self._truth and func.overloadpacket is not aten.any)
        if _operators.is_blind(func):
            return func(*args, **kwargs)
        if _operators.written_arguments(func):
            in_place = torch.Tag.pointwise in func.tags and "out" not in kwargs
            return args[0] if in_place else func(*args, **kwargs)
        return _remembered(func, args, kwargs)


def _remembered(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    key = func, describe(args), describe(tuple(kwargs.items()))
    if key in _results:
        is_single, layouts = _results[key]
        made = tuple(torch.empty_strided(each.shape, each.stride, dtype=each.dtype, device="meta") for each in layouts)
        return made[0] if is_single else made
    if func is aten._grouped_mm.default:  # torch's own takes only bfloat16.
        return func(*(each.bfloat16() for each in args[:2]), *args[2:], **kwargs).to(args[0].dtype)
    result = func(*args, **kwargs)
    parts = result if isinstance(result, tuple) else (result,)
    if all(isinstance(each, Tensor) and each.layout is torch.strided for each in parts):
        if len(_results) > _MOST_RESULTS:
            _results.clear()
        _results[key] = parts is not result, [*map(Layout.of, parts)]
    return result
