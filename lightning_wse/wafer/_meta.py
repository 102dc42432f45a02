"""Runs a model on the meta device, where tensors have shapes and no values."""

import collections
import contextlib
import copy
import functools
import random
import types
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_wse.streaming import _operators, _torch
from lightning_wse.streaming._buffers import describe
from lightning_wse.streaming._tensors import Layout, map_tensors, tensors_in

aten = torch.ops.aten

_LONGEST_LIST, _LARGEST_ARRAY, _DEEPEST = 10_000, 2**20, 3
_WITH_HIDDEN_STATE = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random, collections.deque)
_MOST_RESULTS = 100_000
# torch works most meta results out in Python, which is slow, and a model repeats its layers.
_results: dict[Hashable, tuple[bool, list[Layout]]] = {}


def as_meta(tensor: Tensor) -> Tensor:
    with _torch.unobserved():
        return torch.empty_like(tensor, device="meta")


def twin_of(model: nn.Module) -> Any:
    """A copy without values, and without the user's hooks. Running it leaves the model as it was."""
    return _Twins().of(model, 0)


class _Twins:
    def __init__(self) -> None:
        self._made: dict[int, Any] = {}

    def of(self, value: Any, depth: int) -> Any:
        """``depth`` counts the ordinary objects around it, such as a running mean."""
        made = self._made
        if id(value) in made:
            return made[id(value)]
        if isinstance(value, Tensor):
            own = as_meta(value)
            made[id(value)] = nn.Parameter(own, value.requires_grad) if isinstance(value, nn.Parameter) else own
        elif isinstance(value, nn.Module):
            self._fill(value, _torch.before_compilation(value), 0)
        elif isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.of(value.__self__, depth))
        elif isinstance(value, dict):
            made[id(value)] = mapping = copy.copy(value)
            for key, each in value.items():
                if (own := self.of(each, depth)) is not each:
                    mapping[key] = own
        elif type(value) in (list, tuple, set):
            return type(value)([self.of(each, depth) for each in value] if len(value) <= _LONGEST_LIST else value)
        elif isinstance(value, np.ndarray):
            return value.copy() if value.nbytes <= _LARGEST_ARRAY else np.broadcast_to(value, value.shape)  # Read-only.
        elif isinstance(value, _WITH_HIDDEN_STATE):
            return copy.deepcopy(value)
        elif isinstance(value, Iterator):
            return iter(())  # It cannot be copied, and must not advance.
        elif depth < _DEEPEST and _is_ordinary(value):
            self._fill(value, value, depth + 1)
        return made.get(id(value), value)

    def _fill(self, value: Any, source: Any, depth: int) -> None:
        self._made[id(value)] = own = copy.copy(source)
        for name, each in list(vars(own).items()) if own is not source else ():
            if callable(each) and each is vars(source).get(name) and hasattr(type(own), name):
                del vars(own)[name]  # A wrapper around a method would call the model itself.
            elif name.endswith("_hooks") and isinstance(each, dict):
                # Those of weight_norm and its kin make the weight.
                kept = {key: hook for key, hook in each.items() if type(hook).__module__.startswith("torch.nn.utils")}
                vars(own)[name] = type(each)(kept)
            else:
                vars(own)[name] = self.of(each, depth)


def _is_ordinary(value: Any) -> bool:
    is_code = isinstance(value, (type, types.ModuleType, types.FunctionType, functools.partial))
    is_of_the_run = any(each.__module__.startswith(("lightning.", "logging")) for each in type(value).__mro__)
    return hasattr(value, "__dict__") and not (is_code or is_of_the_run or hasattr(type(value), "__del__"))


@contextlib.contextmanager
def sparing(model: nn.Module) -> Iterator[None]:
    """A twin may still reach the model itself, through a closure. That ends its step before anything has changed."""
    modules = set(model.modules())

    def refuse(module: nn.Module, _: Any) -> None:
        if module in modules:
            raise RuntimeError(f"a function in it holds on to the real {type(module).__name__}")

    with nn.modules.module.register_module_forward_pre_hook(refuse):
        yield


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
