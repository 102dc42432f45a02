"""Rotary positions in Model Zoo's interleaved layout: channels 2i and 2i + 1 form a pair."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_wse._checks import check_choice, check_positive, given
from lightning_wse.models._checks import check_options


class Rotation(NamedTuple):
    """Factors of shape `[..., sequence, 1, rotary_dim]`; the sine is negated on the first channel of each pair."""

    cos: Tensor
    sin: Tensor

    def apply(self, x: Tensor) -> Tensor:
        """Turns the leading channels of `x`, of shape `[batch, sequence, heads, head_size]`."""
        rotary_dim = self.cos.shape[-1]
        if rotary_dim < x.shape[-1]:
            return torch.cat((self.apply(x[..., :rotary_dim]), x[..., rotary_dim:]), dim=-1)
        first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
        return (x * self.cos + _interleave(second, first) * self.sin).to(x.dtype)


class RotaryPositionEmbeddingHelper(nn.Module):
    """Maps positions, `[sequence]` or `[batch, sequence]`, to the `rotation` that attention takes.

    Args:
        max_position_embeddings: The longest sequence. `longrope` chooses its factors by it.
        rotary_dim: Channels of each head that turn.
        rope_theta: Base of the frequencies.
        pos_scaling_factor: By how much the context is stretched.
        pos_scaling_type: `linear`, `llama3`, `yarn` or `longrope`; or `dynamic` or `dynamic_longrope`, which follow
            the length of the sequence.
        pos_scaling_extra_args: The options of that type.
    """

    def __init__(
        self,
        max_position_embeddings: int,
        rotary_dim: int,
        *,
        rope_theta: float = 10000.0,
        pos_scaling_factor: float = 1.0,
        pos_scaling_type: str = "linear",
        pos_scaling_extra_args: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if rotary_dim < 2 or rotary_dim % 2:
            raise ValueError(f"rotary_dim must be a positive even number, not {rotary_dim}.")
        check_positive(rope_theta=rope_theta, pos_scaling_factor=pos_scaling_factor)
        check_choice("pos_scaling_type", pos_scaling_type.lower(), _SCALINGS)
        scaling, options = _SCALINGS[pos_scaling_type.lower()], given(**pos_scaling_extra_args or {})
        check_options("pos_scaling_extra_args", options, scaling)
        for key, value in options.items():
            _check_option(key, value, pairs=rotary_dim // 2)
        plain = [rope_theta ** (-channel / rotary_dim) for channel in range(0, rotary_dim, 2)]
        self._unscaled = _Unscaled(
            plain, rope_theta, pos_scaling_factor, max_position_embeddings, max_position_embeddings
        )
        self._scale = functools.partial(scaling, **options)
        self._follows_length = scaling in (_dynamic, _dynamic_longrope)
        # Python numbers: a buffer would be rounded when the model is cast to 16 bits.
        self.frequencies, self.amplitude = self._scale(self._unscaled)

    def _frequencies_at(self, length: int) -> list[float]:
        return self._scale(self._unscaled._replace(length=length))[0] if self._follows_length else self.frequencies

    def forward(self, positions: Tensor) -> Rotation:
        frequencies = torch.tensor(
            self._frequencies_at(positions.shape[-1]), dtype=torch.float32, device=positions.device
        )
        angles = positions[..., None, None] * frequencies
        cos, sin = angles.cos() * self.amplitude, angles.sin() * self.amplitude
        return Rotation(_interleave(cos, cos), _interleave(-sin, sin))


def _interleave(even: Tensor, odd: Tensor) -> Tensor:
    return torch.stack((even, odd), dim=-1).flatten(-2)


def _check_option(key: str, value: object, pairs: int) -> None:
    name = f"pos_scaling_extra_args.{key}"
    if key in ("long_factor", "short_factor"):
        if not isinstance(value, list | tuple) or len(value) != pairs:
            raise ValueError(f"{name} must list {pairs} numbers, one for each pair of rotary channels.")
        check_positive(**{f"{name}[{index}]": each for index, each in enumerate(value)})
    elif not (value == 0 and key in ("extrapolation_factor", "mscale_a")):
        check_positive(**{name: value})


class _Unscaled(NamedTuple):
    frequencies: list[float]
    theta: float
    factor: float
    longest: int
    length: int

    def blend(self, kept: list[float]) -> list[float]:
        """Each frequency, between itself where `kept` is 1 and itself over the factor where it is 0."""
        return [each * (share + (1 - share) / self.factor) for each, share in zip(self.frequencies, kept, strict=True)]


_Scaled = tuple[list[float], float]  # The frequencies, and the amplitude of sine and cosine.


def _ramp(value: float, low: float, high: float) -> float:
    return min(1.0, max(0.0, (value - low) / (high - low))) if high > low else float(value > low)


def _linear(rope: _Unscaled) -> _Scaled:
    return [each / rope.factor for each in rope.frequencies], 1.0


def _llama3(
    rope: _Unscaled,
    *,
    low_freq_factor: float = 1.0,
    high_freq_factor: float = 4.0,
    original_max_position_embeddings: float = 8192,
) -> _Scaled:
    turns = [original_max_position_embeddings * each / math.tau for each in rope.frequencies]
    return rope.blend([_ramp(each, low_freq_factor, high_freq_factor) for each in turns]), 1.0


def _yarn(
    rope: _Unscaled,
    *,
    original_max_position_embeddings: float,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    extrapolation_factor: float = 1.0,
    mscale_a: float = 0.1,
    mscale_b: float = 1.0,
) -> _Scaled:
    pairs = len(rope.frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original_max_position_embeddings / (times * math.tau), rope.theta)

    low = max(math.floor(pair_that_turns(beta_fast)), 0)
    high = min(math.ceil(pair_that_turns(beta_slow)), 2 * pairs - 1)
    kept = [(1 - _ramp(pair, low, high)) * extrapolation_factor for pair in range(pairs)]
    return rope.blend(kept), mscale_a * math.log(rope.factor) + mscale_b if rope.factor > 1 else 1.0


def _longrope(
    rope: _Unscaled,
    *,
    original_max_position_embeddings: float,
    long_factor: list[float],
    short_factor: list[float],
    attention_factor: float | None = None,
    long_mscale: float | None = None,
    short_mscale: float | None = None,
) -> _Scaled:
    stretch = rope.longest / original_max_position_embeddings
    if rope.factor not in (1, stretch):
        raise ValueError(
            f"pos_scaling_factor is {rope.factor}, but longrope stretches by max_position_embeddings over "
            f"original_max_position_embeddings, which is {stretch}. Leave it out."
        )
    divisors, amplitude = short_factor, short_mscale or 1.0
    if stretch > 1:
        divisors = long_factor
        amplitude = long_mscale or math.sqrt(1 + math.log(stretch, original_max_position_embeddings))
    return [each / by for each, by in zip(rope.frequencies, divisors, strict=True)], attention_factor or amplitude


def _dynamic(rope: _Unscaled, *, original_max_position_embeddings: float) -> _Scaled:
    """NTK scaling: the base grows until the slowest pair is stretched by ``stretch``."""
    stretch = 1 + rope.factor * max(rope.length / original_max_position_embeddings - 1, 0)
    last = max(len(rope.frequencies) - 1, 1)
    return [each * stretch ** (-pair / last) for pair, each in enumerate(rope.frequencies)], 1.0


def _dynamic_longrope(
    rope: _Unscaled,
    *,
    original_max_position_embeddings: float,
    long_factor: list[float],
    short_factor: list[float],
    attention_factor: float | None = None,
) -> _Scaled:
    divisors = long_factor if rope.length > original_max_position_embeddings else short_factor
    return _longrope(
        rope,
        original_max_position_embeddings=original_max_position_embeddings,
        long_factor=divisors,
        short_factor=divisors,
        attention_factor=attention_factor,
    )


_SCALINGS: dict[str, Callable[..., _Scaled]] = {
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "dynamic": _dynamic,
    "dynamic_longrope": _dynamic_longrope,
}
