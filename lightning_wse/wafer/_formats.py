"""Rounds float32 values to the wafer's number formats."""

import dataclasses
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_wse.streaming._tensors import flatten, is_dense
from lightning_wse.streaming._torch import unobserved

_EXPONENT_BITS = 0x7F800000
_PIECE = 2**18  # Elements. A piece stays in a CPU's cache from the first pass over it to the last.
_BLOCK = 32  # Values that share a scale, as in the OCP's microscaling formats.


@dataclasses.dataclass(frozen=True)
class Format:
    """IEEE 754's conventions: the usual bias, subnormals, ties to even, and infinity on overflow."""

    exponent_bits: int
    mantissa_bits: int
    dtype: torch.dtype | None = None

    @property
    def bias(self) -> int:
        return int(2 ** (self.exponent_bits - 1)) - 1

    @property
    def largest(self) -> float:
        return math.ldexp(2 - 2.0**-self.mantissa_bits, self.bias)

    def round(self, values: Tensor) -> Tensor:
        """A new float32 tensor."""
        if self.dtype is not None:
            return values.to(self.dtype).float()
        values = values if is_dense(values) else values.contiguous()
        with unobserved():
            result = torch.empty_like(values)
            size = _PIECE if values.is_cpu else values.numel() + 1
            pieces = flatten(values).view(torch.int32).split(size), flatten(result).view(torch.int32).split(size)
        for bits, powers in zip(*pieces, strict=True) if values.numel() else ():
            # Streaming has to see the first read of a weight, and need not be slowed by the rest.
            torch.bitwise_and(bits, _EXPONENT_BITS, out=powers)
            with unobserved():
                self._round_piece(bits.view(torch.float32), powers.view(torch.float32))
        return result

    def _round_piece(self, values: Tensor, out: Tensor) -> None:
        """``out`` holds each value's power of two. Adding a large multiple of that pushes the spare bits out."""
        top, shift = 2.0**self.bias, 1.5 * 2.0 ** (23 - self.mantissa_bits)
        may_overflow = not out.is_cpu or out.view(torch.int32).amax().view(torch.float32) >= top
        out.clamp_(2.0 ** (1 - self.bias), top)
        torch.sub(values.add(out, alpha=shift), out, alpha=shift, out=out)
        if may_overflow:
            out.mul_(2.0**127 / top).mul_(top / 2.0**127)


FORMATS = {
    "cbfloat16": Format(6, 9),
    "bfloat16": Format(8, 7, torch.bfloat16),
    "float16": Format(5, 10, torch.float16),
}
COMPRESSIONS = {"mx8-e3m4": Format(3, 4), "mx8-e4m3": Format(4, 3)}
COMPRESSED_BYTES = 1 + 1 / _BLOCK


def compress(weight: Tensor, element: Format) -> Tensor:
    """Each block along the last axis is scaled by a power of two, so that its largest value is in the top binade."""
    rows = torch.atleast_1d(weight).float()
    blocks = F.pad(rows, (0, -rows.shape[-1] % _BLOCK)).unflatten(-1, (-1, _BLOCK))
    power = (blocks.abs().amax(-1, keepdim=True).view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    scale = (power / 2.0**element.bias).clamp(min=2.0**-126)
    rounded = element.round((blocks / scale).clamp(-element.largest, element.largest)) * scale
    return rounded.flatten(-2)[..., : rows.shape[-1]].reshape(weight.shape).to(weight.dtype)
