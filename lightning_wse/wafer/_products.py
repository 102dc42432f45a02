"""Computes matrix products in float32, on operands that hold only 16 bits."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_wse.streaming import _operators, _torch
from lightning_wse.streaming._sizes import MIB
from lightning_wse.streaming._tensors import is_dense, is_plain
from lightning_wse.streaming._torch import TorchDispatchMode
from lightning_wse.wafer._formats import Format
from lightning_wse.wafer._levels import Levels
from lightning_wse.wafer._operands import COMPOSITES, is_attention, operands_of

aten = torch.ops.aten

_HALVES = (torch.bfloat16, torch.float16)
_NATIVE = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
# The largest rounded copy: a larger weight is multiplied in tiles.
_TILE = 32 * MIB
_REMEMBERED = 4


@functools.cache
def is_slow(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch would multiply this type about 30 times slower than float32."""
    return device.type == "cpu" and dtype in _HALVES and not any(map(torch.cpu.get_capabilities().get, _NATIVE[dtype]))


class Products(TorchDispatchMode):
    """Sits below autograd, which therefore saves a weight itself, and never a rounded copy of it."""

    supports_higher_order_operators = True
    _is_entered = False

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Around a forward or a backward pass, which may lie inside another."""
        was_entered, self._is_entered = self._is_entered, True
        try:
            with contextlib.nullcontext() if was_entered else self:
                yield
        finally:
            self._is_entered = was_entered
            self._forget()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _torch.without_function_modes():
            places = operands_of(func)
            if places and all(is_plain(args[at]) for at in places):
                return self._product(func, args, kwargs, places)
            if getattr(func, "overloadpacket", None) in COMPOSITES:  # Under inference mode they arrive whole.
                with self:
                    return _torch.decompose(func, args, kwargs)
            if isinstance(func, _torch.OpOverload) and _operators.written_arguments(func):
                self._forget()
            return func(*args, **kwargs)

    def _forget(self) -> None:
        """Tensors may be about to change."""

    def _product(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], places: tuple[int, ...]) -> Any:
        raise NotImplementedError


class Widening(Products):
    """Gives what a 16-bit product would, on a CPU that has none."""

    def _product(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], places: tuple[int, ...]) -> Any:
        dtype = args[places[0]].dtype
        if not is_slow(args[places[0]].device, dtype) or any(args[at].dtype != dtype for at in places):
            return func(*args, **kwargs)
        wide_args, wide_kwargs = _torch.tree_map_only(
            Tensor, lambda each: _cast(each, dtype, torch.float32), (args, kwargs)
        )
        result = func(*wide_args, **wide_kwargs)
        return _map_results(func, result, lambda each: each.to(dtype))


class Rounding(Products):
    def __init__(self, number_format: Format, levels: Levels) -> None:
        super().__init__()
        self._format = number_format
        self.levels = levels
        # Products that follow each other share operands. Holding the source keeps its address from being used again.
        self._recent: OrderedDict[tuple[int, int], tuple[Tensor, Tensor]] = OrderedDict()

    def _forget(self) -> None:
        self._recent.clear()

    def _product(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], places: tuple[int, ...]) -> Any:
        first, level = args[places[0]], self.levels.now()
        batched = is_attention(func) or func.overloadpacket in (aten.bmm, aten.baddbmm)
        # An outer product sums nothing. It is how transformers turns positions into angles, which 16 bits would ruin.
        if func is aten.bmm.default and first.shape[-1] == 1 and _torch.running_node() is None:
            level = None
        if level is None or (level == 0 and batched) or first.dtype != torch.float32:
            return func(*args, **kwargs)
        with _tensor_cores() if first.is_cuda else contextlib.nullcontext():
            if func in (aten.mm.default, aten.addmm.default) and args[places[1]].nbytes > _TILE:
                bias = args[0] if places[0] else None
                result = self._in_tiles(bias, self._rounded(first), args[places[1]], **kwargs)
            else:
                result = func(
                    *(self._rounded(each) if at in places else each for at, each in enumerate(args)), **kwargs
                )
        return _map_results(func, result, self._format.round) if level == 2 else result

    def _rounded(self, operand: Tensor) -> Tensor:
        if operand.nbytes > _TILE or not is_dense(operand):
            return self._format.round(operand)
        key = operand.data_ptr(), operand.numel()
        if key not in self._recent:
            self._recent[key] = operand, self._format.round(operand)
        self._recent.move_to_end(key)
        rounded = self._recent[key][1]
        if len(self._recent) > _REMEMBERED:
            self._recent.popitem(last=False)
        with _torch.unobserved():
            return rounded.as_strided(operand.shape, operand.stride())

    def _in_tiles(self, bias: Tensor | None, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
        result = left.new_zeros(len(left), right.shape[1])
        if bias is not None and beta:
            result.add_(bias, alpha=beta)
        # Along the axis on which a tile is one stretch of memory.
        axis = int(right.stride(0) < right.stride(1))
        size = max(1, _TILE * right.shape[axis] // right.nbytes)
        for tile, part in zip(right.split(size, axis), (result if axis else left).split(size, 1), strict=True):
            target, factor = (part, left) if axis else (result, part)
            target.addmm_(factor, self._format.round(tile), alpha=alpha)
        return result


def _cast(tensor: Tensor, source: torch.dtype, target: torch.dtype) -> Tensor:
    return tensor.to(target) if tensor.dtype == source else tensor


def _map_results(func: Any, result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(result, Tensor):
        return change(result)
    # Attention also returns what only its backward pass reads.
    count = 3 if "backward" in func.__name__ else 1
    return *(each if each is None else change(each) for each in result[:count]), *result[count:]


@contextlib.contextmanager
def _tensor_cores() -> Iterator[None]:
    """TF32 has float32's range and 10 bits of mantissa, so it holds every rounded operand exactly."""
    matmul: Any = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before
