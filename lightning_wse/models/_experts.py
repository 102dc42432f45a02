"""The experts of a mixture, in Model Zoo's two layouts.

Both take and return a list with each expert's tokens, so that a weight is read once a pass. An expert without tokens
runs too: its gradient is then 0 and not None, and every rank uses the same parameters.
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
        # Model Zoo's shape, but each expert in one stretch of memory, so that it can be streamed without the others.
        # Registered before it is filled: registration is what places a parameter in MemoryX.
        self.expert_weights = nn.Parameter(torch.empty_permuted((out_features, experts, in_features), (1, 0, 2)))
        if not self.expert_weights.is_meta:
            for weight in self.expert_weights.detach().unbind(1):
                initializer(weight)
        self.expert_biases = nn.ParameterList(torch.zeros(out_features) for _ in range(experts)) if bias else None

    def forward(self, parts: list[Tensor]) -> list[Tensor]:
        biases = [None] * len(parts) if self.expert_biases is None else self.expert_biases
        # One `unbind`, since the backward of indexing would make a gradient of the full size for each expert.
        # Along the first axis, so that the gradient is made in the weight's own layout.
        weights, is_counting = self.expert_weights.transpose(0, 1), parts[0].is_meta
        experts = zip(
            parts, (weights[: len(parts)] if is_counting else weights).unbind(), biases, strict=not is_counting
        )
        return [F.linear(tokens, weight, bias) for tokens, weight, bias in experts]


class _ExpertLayer(FeedForwardLayer):
    def forward(self, parts: list[Tensor]) -> list[Tensor]:  # type: ignore[override]
        outputs, gate = self.linear_layer(parts), self.linear_layer_for_glu
        if gate is None:
            return [self.activation(x) for x in outputs]
        return [x * self.activation(gated) for x, gated in zip(outputs, gate(parts), strict=True)]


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
        self.fused_ffns = nn.ModuleList([_ExpertLayer(widen, nonlinearity), _ExpertLayer(narrow, None)])

    def forward(self, parts: list[Tensor]) -> list[Tensor]:
        for layer in self.fused_ffns:
            parts = layer(parts)
        return parts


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

    def forward(self, parts: list[Tensor]) -> list[Tensor]:
        return [expert(tokens) for expert, tokens in zip(self.experts, parts, strict=not parts[0].is_meta)]
