"""Picks the entries that stay."""

import math

import torch
from torch import Tensor


def count_kept(sparsity: float, size: int) -> int:
    """Rounded down, but not for the error in `1 - 0.9`."""
    return math.floor(round((1 - sparsity) * size, 6))


def largest(scores: Tensor, count: int) -> Tensor:
    """Exactly that many. Among equals the first ones win, on any device."""
    flat = scores.flatten().nan_to_num(nan=0.0, neginf=-math.inf)
    if not 0 < count < len(flat):
        return torch.full_like(scores, count > 0, dtype=torch.bool)
    least = flat.kthvalue(len(flat) - count + 1).values
    chosen = flat > least
    chosen[(flat == least).nonzero().flatten()[: count - int(chosen.sum())]] = True
    return chosen.view(scores.shape)


def regrown(weight: Tensor, mask: Tensor, scores: Tensor, sparsity: float, drop_fraction: float) -> Tensor:
    """Drops the smallest live entries, and fills up to the target with the best of all others."""
    target = count_kept(sparsity, mask.numel())
    count = min(count_kept(drop_fraction, int(mask.sum())), target)
    kept = largest(weight.abs().masked_fill_(~mask, -math.inf), count)
    return kept | largest(scores.masked_fill(kept, -math.inf), target - count)


def checkerboard(weight: Tensor, sparsity: float) -> Tensor:
    """Evenly spaced along each row, and shifted from one row to the next."""
    width = weight.shape[-1]
    rows, columns = (torch.arange(size, device=weight.device) for size in (weight.numel() // width, width + 1))
    passed = ((rows[:, None] * (width - 1) + columns).double() * (1 - sparsity) + 1e-6).floor()
    return passed.diff().bool().view(weight.shape)
