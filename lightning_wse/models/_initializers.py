"""Model Zoo's weight initializers, applied in place."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_wse._checks import check_choice, check_positive

Initializer = Callable[[Tensor], object]
InitializerSpec = str | dict[str, Any]
InitializerLike = InitializerSpec | Initializer

_CHUNK_ELEMENTS = 1 << 20
_STD_AFTER_CUTTING = 0.87962566103423978  # Of a standard normal distribution, at two deviations.


def _truncated_normal(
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
        for chunk in weight.detach().split(max(1, _CHUNK_ELEMENTS // weight[0].numel())):
            draw = torch.empty_like(chunk, dtype=torch.float32).uniform_(*quantiles)
            chunk.copy_(draw.erfinv_().mul_(width).add_(mean).clamp_(low, high))

    return fill


def _normal(*, mean: float = 0.0, std: float = 0.05) -> Initializer:
    check_positive(std=std)
    return lambda weight: nn.init.normal_(weight, mean, std)


def _uniform(*, a: float = -0.05, b: float = 0.05) -> Initializer:
    _check_bounds(a, b)
    return lambda weight: nn.init.uniform_(weight, a, b)


def _xavier_normal(*, gain: float = 1.0) -> Initializer:
    return lambda weight: nn.init.xavier_normal_(weight, gain)


def _xavier_uniform(*, gain: float = 1.0) -> Initializer:
    return lambda weight: nn.init.xavier_uniform_(weight, gain)


def _kaiming(
    fill: Callable[..., Tensor], /, *, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Initializer:
    check_choice("mode", mode, ("fan_in", "fan_out"))
    check_choice("nonlinearity", nonlinearity, ("leaky_relu", "relu", "linear", "sigmoid", "tanh", "selu"))
    return partial(fill, a=a, mode=mode, nonlinearity=nonlinearity)


def _variance_scaling(
    *, scale: float = 1.0, mode: str = "fan_in", distribution: str = "truncated_normal"
) -> Initializer:
    check_positive(scale=scale)
    check_choice("mode", mode, ("fan_in", "fan_out", "fan_avg"))
    check_choice("distribution", distribution, ("truncated_normal", "normal", "uniform"))

    def fill(weight: Tensor) -> None:
        fan_out, fan_in = weight.shape
        std = math.sqrt(scale / {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[mode])
        if distribution == "uniform":
            nn.init.uniform_(weight, -std * math.sqrt(3), std * math.sqrt(3))
        elif distribution == "normal":
            nn.init.normal_(weight, 0, std)
        else:
            _truncated_normal(std=std / _STD_AFTER_CUTTING)(weight)

    return fill


def _constant(*, val: float) -> Initializer:
    return lambda weight: nn.init.constant_(weight, val)


def _check_bounds(a: float, b: float) -> None:
    if not a < b:
        raise ValueError(f"the lower bound a={a} must be below the upper bound b={b}.")


_BY_NAME: dict[str, Callable[..., Initializer]] = {
    "truncated_normal": _truncated_normal,
    "normal": _normal,
    "uniform": _uniform,
    "xavier_normal": _xavier_normal,
    "glorot_normal": _xavier_normal,
    "xavier_uniform": _xavier_uniform,
    "glorot_uniform": _xavier_uniform,
    "kaiming_normal": partial(_kaiming, nn.init.kaiming_normal_),
    "kaiming_uniform": partial(_kaiming, nn.init.kaiming_uniform_),
    "variance_scaling": _variance_scaling,
    "lecun_normal": lambda: _variance_scaling(),
    "lecun_uniform": lambda: _variance_scaling(distribution="uniform"),
    "constant": _constant,
    "zeros": lambda: nn.init.zeros_,
    "ones": lambda: nn.init.ones_,
    "eye": lambda: nn.init.eye_,
}


def parse_initializer(argument: str, spec: InitializerLike, factor: float = 1.0) -> Initializer:
    """The initializer that a name or a `{name, ...}` mapping describes, with its spread times `factor`.

    `argument` is for error messages. A function that fills a tensor is taken as it is.
    """
    if callable(spec):
        return spec
    options: dict[str, Any] = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    name = options.pop("name", None)
    check_choice(f"The name of {argument}", name, _BY_NAME)
    factory = _BY_NAME[name]
    signature = inspect.signature(factory)
    try:
        bound = signature.bind(**options)
    except TypeError as error:
        accepted = ", ".join(signature.parameters) or "no options"
        raise ValueError(f"{argument}: {error}; {name} takes {accepted}.") from None
    for key, value in options.items():
        default = signature.parameters[key].default
        if not (isinstance(value, int | float) or isinstance(default, str) or value is default):
            raise ValueError(f"{argument}: {key} must be a number, not {value!r}.")
    bound.apply_defaults()
    options = bound.arguments
    if name in ("truncated_normal", "normal", "uniform"):
        options |= {key: options[key] * factor for key in ("std", "a", "b") if options.get(key) is not None}
        factor = 1.0
    try:
        fill = factory(**options)
    except ValueError as error:
        raise ValueError(f"{argument}: {error}") from None
    return fill if factor == 1 else lambda weight: (fill(weight), weight.detach().mul_(factor))
