"""The feed-forward network of a transformer block."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_wse.models._initializers import Initializer
from lightning_wse.models._weights import linear


def _identity(x: Tensor) -> Tensor:
    return x


def _quick_gelu(x: Tensor) -> Tensor:
    return x * (1.702 * x).sigmoid()


def _squared_relu(x: Tensor) -> Tensor:
    return x.relu().square()


_GATED: dict[str, Callable[[Tensor], Tensor]] = {"swiglu": F.silu, "geglu": F.gelu, "reglu": F.relu, "liglu": _identity}
NONLINEARITIES: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_fast": partial(F.gelu, approximate="tanh"),
    "quick_gelu": _quick_gelu,
    "relu": F.relu,
    "silu": F.silu,
    "squared_relu": _squared_relu,
    **_GATED,
}


class FeedForwardLayer(nn.Module):
    """A linear layer and its nonlinearity. A gated one activates a second linear layer and multiplies the two."""

    def __init__(
        self, in_features: int, out_features: int, *, nonlinearity: str | None, bias: bool, initializer: Initializer
    ) -> None:
        super().__init__()
        branch = partial(linear, in_features, out_features, bias=bias, initializer=initializer)
        self.activation = _identity if nonlinearity is None else NONLINEARITIES[nonlinearity]
        self.linear_layer = branch()
        self.linear_layer_for_glu = branch() if nonlinearity in _GATED else None

    def forward(self, x: Tensor) -> Tensor:
        if self.linear_layer_for_glu is None:
            return self.activation(self.linear_layer(x))
        return self.linear_layer(x) * self.activation(self.linear_layer_for_glu(x))


class FeedForwardNetwork(nn.Module):
    def __init__(
        self,
        *,
        hidden_size: int,
        filter_size: int,
        nonlinearity: str,
        bias: bool,
        initializer: Initializer,
        output_initializer: Initializer,
    ) -> None:
        super().__init__()
        self.ffn = nn.Sequential(
            FeedForwardLayer(hidden_size, filter_size, nonlinearity=nonlinearity, bias=bias, initializer=initializer),
            FeedForwardLayer(filter_size, hidden_size, nonlinearity=None, bias=bias, initializer=output_initializer),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.ffn(x)
