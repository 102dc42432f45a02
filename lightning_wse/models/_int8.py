"""Linear layers whose products are of int8 operands, summed in int32."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_wse.models._layer_kinds import is_conv1d, is_linear
from lightning_wse.streaming._torch import int8_product

_LARGEST = 127
# Longer sums of the largest products would overflow int32.
_MOST_TERMS = 2**17


def use_int8(model: nn.Module) -> int:
    """Each layer keeps its class and its parameters. Returns how many there are."""
    layers = [each for each in model.modules() if is_linear(each)]
    for layer in layers:
        layer.forward = functools.partial(_forward, layer)
    return len(layers)


def _forward(layer: Any, input: Tensor) -> Tensor:
    weight = layer.weight.T if is_conv1d(layer) else layer.weight
    if input.is_meta or not input.numel():
        return F.linear(input, weight, layer.bias)
    device = input.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else input.dtype
    result = _Product.apply(input.reshape(-1, input.shape[-1]).to(dtype), weight).view(*input.shape[:-1], -1)
    return result if layer.bias is None else result + layer.bias.to(dtype)


class _Product(torch.autograd.Function):
    """The weight's gradient stays in floating point, as in Levanter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _by_rows(x, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        of_x = _by_rows(gradient, weight.T) if ctx.needs_input_grad[0] else None
        return of_x, (gradient.T @ x).to(weight.dtype) if ctx.needs_input_grad[1] else None


def _by_rows(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right.T``, with one scale for each row of either."""
    (a, a_scales), (b, b_scales) = _quantized(left), _quantized(right)
    first, *others = (
        int8_product(x, y.T) for x, y in zip(a.split(_MOST_TERMS, 1), b.split(_MOST_TERMS, 1), strict=True)
    )
    return sum(others, first.float()).mul_(a_scales).mul_(b_scales.T).to(left.dtype)


def _quantized(rows: Tensor) -> tuple[Tensor, Tensor]:
    """A NaN or an infinity lives on in its row's scale."""
    scales = torch.linalg.vector_norm(rows, torch.inf, dim=1, keepdim=True).float() / _LARGEST
    steps = (rows / scales.masked_fill(scales == 0, 1)).round_()
    return steps.to(torch.int8, memory_format=torch.contiguous_format), scales
