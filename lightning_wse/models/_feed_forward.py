"""The feed-forward network of a transformer block."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_wse._checks import check_choice, check_rates, check_sizes
from lightning_wse.models._initializers import InitializerLike, parse_initializer
from lightning_wse.models._weights import linear


def _identity(x: Tensor) -> Tensor:
    return x


class _SpelledOutGelu(torch.autograd.Function):
    """Rounds as GPT-2's own formula does, but keeps only its input for backward.

    The fused kernel is as accurate, yet its rounding moves GPT-2's logits by 3e-3.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        gate = x.pow(3).mul_(0.044715).add_(x).mul_(math.sqrt(2 / math.pi)).tanh_().add_(1)
        return gate.mul_(x).mul_(0.5)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.gelu_backward(gradient, *ctx.saved_tensors, approximate="tanh")


def _gelu_new(x: Tensor) -> Tensor:
    # In 16 bits each step of the formula would round, and the kernel rounds once.
    return F.gelu(x, approximate="tanh") if x.itemsize < 4 else _SpelledOutGelu.apply(x)


def _quick_gelu(x: Tensor) -> Tensor:
    return x * (1.702 * x).sigmoid()


def _squared_relu(x: Tensor) -> Tensor:
    return x.relu().square()


_GATED: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": F.silu,
    "geglu": F.gelu,
    "geglu_tanh": partial(F.gelu, approximate="tanh"),
    "reglu": F.relu,
    "liglu": _identity,
}
NONLINEARITIES: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": _gelu_new,
    "gelu_fast": partial(F.gelu, approximate="tanh"),
    "quick_gelu": _quick_gelu,
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
    "squared_relu": _squared_relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "mish": F.mish,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "linear": _identity,
    **_GATED,
}


class FeedForwardLayer(nn.Module):
    """A linear layer and its nonlinearity. A gated one activates a second linear layer and multiplies the two."""

    def __init__(self, make_linear: Callable[[], nn.Module], nonlinearity: str | None, dropout: float = 0.0) -> None:
        super().__init__()
        self.activation = _identity if nonlinearity is None else NONLINEARITIES[nonlinearity]
        self.dropout_rate = dropout
        self.linear_layer = make_linear()
        self.linear_layer_for_glu = make_linear() if nonlinearity in _GATED else None

    def forward(self, inputs: Tensor) -> Tensor:
        x = self.linear_layer(inputs)
        gate = self.linear_layer_for_glu
        x = self.activation(x) if gate is None else x * self.activation(gate(inputs))
        return F.dropout(x, self.dropout_rate, self.training) if self.dropout_rate else x


class FeedForwardNetwork(nn.Module):
    """Linear layers in a row, each with its activation and dropout.

    Args:
        input_unit: Width of the input.
        layers_units: Width after each layer.
        layers_activation: For each layer a name such as `gelu` or the gated `swiglu`, or None.
        layers_dropout_rates: For each layer a rate, or None.
        use_bias: Whether the layers have biases.
        kernel_initializer: For the weights.
        output_layer_initializer: For the last layer's weight instead.
    """

    def __init__(
        self,
        input_unit: int,
        layers_units: Sequence[int],
        layers_activation: Sequence[str | None] | None = None,
        layers_dropout_rates: Sequence[float | None] | None = None,
        use_bias: bool = False,
        *,
        kernel_initializer: InitializerLike = "xavier_uniform",
        output_layer_initializer: InitializerLike | None = None,
    ) -> None:
        super().__init__()
        depth = len(layers_units)
        activations, rates = layers_activation or [None] * depth, layers_dropout_rates or [None] * depth
        if not depth == len(activations) == len(rates):
            raise ValueError(
                f"layers_activation and layers_dropout_rates need an item for each of {depth} layers_units."
            )
        for units, activation, rate in zip(layers_units, activations, rates, strict=True):
            check_sizes(input_unit=input_unit, layers_units=units)
            check_choice("An item of layers_activation", activation, [*NONLINEARITIES, None])
            check_rates(layers_dropout_rates=rate or 0.0)
        fill = parse_initializer("kernel_initializer", kernel_initializer)
        fills = [fill] * (depth - 1) + [parse_initializer("output_layer_initializer", output_layer_initializer or fill)]
        widths = [input_unit, *layers_units]
        self.ffn = nn.Sequential()
        for index in range(depth):
            make = partial(linear, widths[index], widths[index + 1], bias=use_bias, initializer=fills[index])
            self.ffn.append(FeedForwardLayer(make, activations[index], rates[index] or 0.0))

    def forward(self, x: Tensor) -> Tensor:
        return self.ffn(x)
