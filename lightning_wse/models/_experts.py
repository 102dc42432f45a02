"""The experts of a mixture, in Model Zoo's two layouts.

Both take the tokens sorted by expert, and how many each expert has, so that a weight is read once a pass. An expert
without tokens runs too: its gradient is then 0 and not None, and every rank uses the same parameters.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_wse.models._feed_forward import FeedForwardLayer, FeedForwardNetwork
from lightning_wse.models._initializers import Initializer


class ExpertLinear(nn.Module):
    def __init__(self, experts: int, in_features: int, out_features: int, bias: bool, initializer: Initializer) -> None:
        super().__init__()
        # Registered before it is filled: registration is what places a parameter in MemoryX.
        self.expert_weights = nn.Parameter(torch.empty(out_features, experts, in_features))
        if not self.expert_weights.is_meta:
            for weight in self.expert_weights.detach().unbind(1):
                initializer(weight)
        self.expert_biases = nn.ParameterList(torch.zeros(out_features) for _ in range(experts)) if bias else None

    def forward(self, x: Tensor, counts: list[int]) -> Tensor:
        biases = [None] * len(counts) if self.expert_biases is None else self.expert_biases
        # One `unbind`, since the backward of indexing would make a gradient of the full size for each expert.
        experts = zip(x.split(counts), self.expert_weights.unbind(1), biases, strict=True)
        return torch.cat([F.linear(tokens, weight, bias) for tokens, weight, bias in experts])


class FusedExperts(nn.Module):
    def __init__(
        self,
        experts: int,
        hidden_size: int,
        filter_size: int,
        nonlinearity: str,
        bias: bool,
        fills: Sequence[Initializer],
    ) -> None:
        super().__init__()
        widen = partial(ExpertLinear, experts, hidden_size, filter_size, bias, fills[0])
        narrow = partial(ExpertLinear, experts, filter_size, hidden_size, bias, fills[1])
        self.fused_ffns = nn.ModuleList([FeedForwardLayer(widen, nonlinearity), FeedForwardLayer(narrow, None)])

    def forward(self, x: Tensor, counts: list[int]) -> Tensor:
        for layer in self.fused_ffns:
            x = layer(x, counts)
        return x


class SeparateExperts(nn.Module):
    def __init__(
        self,
        experts: int,
        hidden_size: int,
        filter_size: int,
        nonlinearity: str,
        bias: bool,
        fills: Sequence[Initializer],
    ) -> None:
        super().__init__()
        make = partial(FeedForwardNetwork, hidden_size, [filter_size, hidden_size], [nonlinearity, None], None, bias)
        self.experts = nn.ModuleList(
            make(kernel_initializer=fills[0], output_layer_initializer=fills[1]) for _ in range(experts)
        )

    def forward(self, x: Tensor, counts: list[int]) -> Tensor:
        return torch.cat([expert(tokens) for expert, tokens in zip(self.experts, x.split(counts), strict=True)])
