"""Computes matrix products in float32, on operands that hold only 16 bits."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_wse.streaming import _torch
from lightning_wse.streaming._kernels import Call, handling
from lightning_wse.streaming._sizes import MIB
from lightning_wse.streaming._tensors import is_dense, map_tensors
from lightning_wse.wafer._formats import Format
from lightning_wse.wafer._levels import Levels

aten = torch.ops.aten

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
    return device.type == "cpu" and dtype in _NATIVE and not any(map(torch.cpu.get_capabilities().get, _NATIVE[dtype]))


def widening() -> contextlib.AbstractContextManager[None]:
    """Products give what 16-bit ones would, on a CPU that has none."""
    return handling(_widened)


def _widened(call: Call) -> Any:
    first, *others = call.operands
    if not is_slow(first.device, first.dtype) or any(each.dtype != first.dtype for each in others):
        return call.run(call.args)
    args, kwargs = map_tensors(
        lambda each: each.float() if each.dtype == first.dtype else each, (call.args, call.kwargs)
    )
    return call.deliver(_map_results(call, call.operation.default(*args, **kwargs), lambda each: each.to(first.dtype)))


class Rounding:
    """It acts below autograd, which therefore saves a weight itself, and never a rounded copy of it."""

    def __init__(self, number_format: Format, levels: Levels) -> None:
        self._format = number_format
        self.levels = levels
        # Products that follow each other share operands. Holding the source keeps its address from being used again.
        self._recent: OrderedDict[tuple[int, ...], tuple[Tensor, Tensor]] = OrderedDict()

    @contextlib.contextmanager
    def computing(self, model: Any) -> Iterator[None]:
        """Around a forward or a backward pass, which may lie inside another."""
        try:
            with handling(self._product), self.levels.watching(model):
                yield
        finally:
            self._recent.clear()

    def _product(self, call: Call) -> Any:
        (first, second, *_), level, operation = call.operands, self.levels.now(), call.operation
        batched = call.is_attention or operation in (aten.bmm, aten.baddbmm)
        # An outer product sums nothing. It is how transformers turns positions into angles, which 16 bits would ruin.
        if operation is aten.bmm and first.shape[-1] == 1 and _torch.running_node() is None:
            level = None
        if level is None or (level == 0 and batched) or first.dtype != torch.float32:
            return call.run(call.args)
        with _tensor_cores() if first.is_cuda else contextlib.nullcontext():
            if operation in (aten.mm, aten.addmm) and second.nbytes > _TILE:
                result = self._in_tiles(call, self._rounded(first), second, **call.kwargs)
            else:
                result = call.run(
                    [self._rounded(each) if at in call.places else each for at, each in enumerate(call.args)]
                )
        return call.deliver(_map_results(call, result, self._format.round) if level == 2 else result)

    def _rounded(self, operand: Tensor) -> Tensor:
        # An inference tensor does not count its edits.
        if operand.nbytes > _TILE or operand.is_inference() or not is_dense(operand):
            return self._format.round(operand)
        key = operand.data_ptr(), operand.numel(), _torch.version(operand)
        if key not in self._recent:
            if len(self._recent) == _REMEMBERED:
                self._recent.popitem(last=False)
            self._recent[key] = operand, self._format.round(operand)
        self._recent.move_to_end(key)
        return self._recent[key][1].as_strided(operand.shape, operand.stride())

    def _in_tiles(self, call: Call, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
        result = left.new_zeros(len(left), right.shape[1])
        if call.operation is aten.addmm and beta:
            result.add_(call.args[0], alpha=beta)
        # Along the axis on which a tile is one stretch of memory.
        axis = int(right.stride(0) < right.stride(1))
        size = max(1, _TILE * right.shape[axis] // right.nbytes)
        for tile, part in zip(right.split(size, axis), (result if axis else left).split(size, 1), strict=True):
            target, factor = (part, left) if axis else (result, part)
            target.addmm_(factor, self._format.round(tile), alpha=alpha)
        return result


def _map_results(call: Call, result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(result, Tensor):
        return change(result)
    # Attention also returns what only its backward pass reads.
    count = 3 if "backward" in call.operation.__name__ else 1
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
