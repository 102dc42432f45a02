"""The types that a model computes in."""

import torch
from torch import Tensor


def compute_type(x: Tensor) -> torch.dtype:
    """Of a product with ``x``. A mask of another type would be cast, and kept for backward, once for each block."""
    autocast = not x.is_meta and x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if autocast else x.dtype


def widened(tensor: Tensor) -> Tensor:
    """In at least float32, for arithmetic that 16 bits would round."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
