"""Torch's linear layer and table, built with our initializer in place of torch's."""

import torch
from torch import nn

from lightning_wse.models._initializers import Initializer

# Each layer starts on the meta device and is then given its parameters. That skips torch's own
# initialisation, a whole extra pass over MemoryX, and keeps the types that other tools look for.


def linear(in_features: int, out_features: int, *, bias: bool, initializer: Initializer) -> nn.Linear:
    layer = nn.Linear(in_features, out_features, bias=False, device="meta")
    _add_weight(layer, initializer)
    if bias:
        layer.bias = nn.Parameter(torch.zeros(out_features))
    return layer


def table(rows: int, width: int, *, initializer: Initializer) -> nn.Embedding:
    layer = nn.Embedding(rows, width, _weight=torch.empty(rows, width, device="meta"))
    _add_weight(layer, initializer)
    return layer


def tied_linear(source: nn.Embedding, *, bias: bool) -> nn.Linear:
    """A projection onto the rows of `source`, which shares its weight."""
    layer = nn.Linear(source.embedding_dim, source.num_embeddings, bias=False, device="meta")
    layer.weight = source.weight
    if bias:
        layer.bias = nn.Parameter(torch.zeros(source.num_embeddings))
    return layer


def _add_weight(layer: nn.Linear | nn.Embedding, initializer: Initializer) -> None:
    # Registered before it is filled: registration is what places a parameter in MemoryX.
    layer.weight = nn.Parameter(torch.empty(layer.weight.shape))
    if not layer.weight.is_meta:
        initializer(layer.weight)
