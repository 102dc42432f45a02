"""Model Zoo's weight initializers, applied in place."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_wse.models._checks import check_choice, check_positive

Initializer = Callable[[Tensor], object]
InitializerSpec = str | dict[str, Any]

_CHUNK_ELEMENTS = 1 << 20


def truncated_normal(
    *, mean: float = 0.0, std: float = 0.05, a: float | None = None, b: float | None = None
) -> Initializer:
    """A normal distribution cut at the absolute bounds `a` and `b`."""
    check_positive(std=std)
    low = -2 * std if a is None else a
    high = 2 * std if b is None else b
    _check_bounds(low, high)
    width = std * math.sqrt(2)
    quantiles = math.erf((low - mean) / width), math.erf((high - mean) / width)

    def fill(weight: Tensor) -> None:
        # Drawn in fp32, since erfinv of 16-bit numbers is coarse, and in chunks, so that
        # a weight in a mapped file is written once and has no temporary of its own size.
        for chunk in weight.detach().view(-1).split(_CHUNK_ELEMENTS):
            draw = torch.empty_like(chunk, dtype=torch.float32).uniform_(*quantiles)
            chunk.copy_(draw.erfinv_().mul_(width).add_(mean).clamp_(low, high))

    return fill


def normal(*, mean: float = 0.0, std: float = 0.05) -> Initializer:
    check_positive(std=std)
    return lambda weight: nn.init.normal_(weight, mean, std)


def _uniform(*, a: float = -0.05, b: float = 0.05) -> Initializer:
    _check_bounds(a, b)
    return lambda weight: nn.init.uniform_(weight, a, b)


def _xavier_normal(*, gain: float = 1.0) -> Initializer:
    return lambda weight: nn.init.xavier_normal_(weight, gain)


def _xavier_uniform(*, gain: float = 1.0) -> Initializer:
    return lambda weight: nn.init.xavier_uniform_(weight, gain)


def _constant(*, val: float) -> Initializer:
    return lambda weight: nn.init.constant_(weight, val)


def _check_bounds(a: float, b: float) -> None:
    if not a < b:
        raise ValueError(f"the lower bound a={a} must be below the upper bound b={b}.")


_BY_NAME: dict[str, Callable[..., Initializer]] = {
    "truncated_normal": truncated_normal,
    "normal": normal,
    "uniform": _uniform,
    "xavier_normal": _xavier_normal,
    "glorot_normal": _xavier_normal,
    "xavier_uniform": _xavier_uniform,
    "glorot_uniform": _xavier_uniform,
    "constant": _constant,
    "zeros": lambda: nn.init.zeros_,
    "ones": lambda: nn.init.ones_,
}


def parse_initializer(argument: str, spec: InitializerSpec | None) -> Initializer | None:
    """The initializer that a name or a `{name, ...}` mapping describes; `argument` is for error messages."""
    if spec is None:
        return None
    options: dict[str, Any] = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    name = options.pop("name", None)
    check_choice(f"The name of {argument}", name, _BY_NAME)
    factory = _BY_NAME[name]
    signature = inspect.signature(factory)
    try:
        signature.bind(**options)
    except TypeError as error:
        accepted = ", ".join(signature.parameters) or "no options"
        raise ValueError(f"{argument}: {error}; {name} takes {accepted}.") from None
    for key, value in options.items():
        if not isinstance(value, int | float):
            raise ValueError(f"{argument}: {key} must be a number, not {value!r}.")
    try:
        return factory(**options)
    except ValueError as error:
        raise ValueError(f"{argument}: {error}") from None
