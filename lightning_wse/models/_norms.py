"""Normalisation layers, by Model Zoo's names."""

from collections.abc import Callable
from functools import partial

from torch import nn

from lightning_wse._checks import check_choice

NORMS: dict[str, Callable[..., nn.Module]] = {
    "layernorm": nn.LayerNorm,
    "rmsnorm": nn.RMSNorm,
    "biasless-layernorm": partial(nn.LayerNorm, bias=False),
    "nonparametric-layernorm": partial(nn.LayerNorm, elementwise_affine=False),
}


def get_norm(norm_type: str) -> Callable[..., nn.Module]:
    """The torch layer that a `norm_type` stands for, to be called as `(size, eps=...)`."""
    check_choice("norm_type", norm_type, NORMS)
    return NORMS[norm_type]
