"""Rotary positions in Model Zoo's interleaved layout: channels 2i and 2i + 1 form a pair."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rotation(NamedTuple):
    """Factors of shape `[sequence, 1, rotary_dim]`; the sine is negated on the first channel of each pair."""

    cos: Tensor
    sin: Tensor


def rotation(length: int, *, rotary_dim: int, theta: float, device: torch.device) -> Rotation:
    # Made on each pass: a buffer would be rounded when the model is cast to 16 bits.
    exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32, device=device) / rotary_dim
    positions = torch.arange(length, dtype=torch.float32, device=device)
    angles = positions[:, None, None] * theta**-exponents
    cos, sin = angles.cos(), angles.sin()
    return Rotation(_interleave(cos, cos), _interleave(-sin, sin))


def rotate(x: Tensor, by: Rotation) -> Tensor:
    """Turns the leading channels of `x`, of shape `[batch, sequence, heads, head_size]`."""
    rotary_dim = by.cos.shape[-1]
    if rotary_dim < x.shape[-1]:
        return torch.cat((rotate(x[..., :rotary_dim], by), x[..., rotary_dim:]), dim=-1)
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    return (x * by.cos + _interleave(second, first) * by.sin).to(x.dtype)


def _interleave(even: Tensor, odd: Tensor) -> Tensor:
    return torch.stack((even, odd), dim=-1).flatten(-2)
