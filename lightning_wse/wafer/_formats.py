"""Rounds float32 values to the wafer's number formats."""

import dataclasses
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_wse.streaming._tensors import is_dense

_EXPONENT_BITS = torch.tensor(0x7F800000, dtype=torch.int32, device="cpu")
_PIECE = 2**17  # Elements. A piece stays in a CPU's cache from the first pass over it to the last.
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
        result, count = torch.empty_like(values), values.numel()
        size = _PIECE if values.is_cpu else count
        scratch = values.new_empty(min(size, count))
        for start in range(0, count, size or 1):
            shape = (min(size, count - start),)
            piece = values.as_strided(shape, (1,), int(values.storage_offset()) + start)
            self._round_piece(piece, scratch.as_strided(shape, (1,)), result.as_strided(shape, (1,), start))
        return result

    def _round_piece(self, values: Tensor, powers: Tensor, out: Tensor) -> None:
        """Adding a large multiple of each value's power of two pushes the spare bits out."""
        top, shift = 2.0**self.bias, 1.5 * 2.0 ** (23 - self.mantissa_bits)
        bits = torch.bitwise_and(values.view(torch.int32), _EXPONENT_BITS, out=powers.view(torch.int32))
        may_overflow = not out.is_cpu or bits.max().item() >= (127 + self.bias) << 23
        torch.add(values, powers.clamp_(2.0 ** (1 - self.bias), top), alpha=shift, out=out).sub_(powers, alpha=shift)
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
