"""Normalisation layers, by Model Zoo's names."""

from collections.abc import Callable
from functools import partial

from torch import nn

NORMS: dict[str, Callable[..., nn.Module]] = {
    "layernorm": nn.LayerNorm,
    "rmsnorm": nn.RMSNorm,
    "biasless-layernorm": partial(nn.LayerNorm, bias=False),
    "nonparametric-layernorm": partial(nn.LayerNorm, elementwise_affine=False),
}
