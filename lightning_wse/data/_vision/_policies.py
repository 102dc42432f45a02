"""RandAugment and TrivialAugment, which draw from one set of operations."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from lightning_wse._schema import Checked
from lightning_wse.data._vision._geometry import check_color, color_for


class _Strongest(NamedTuple):
    shear: float
    pixels_across: float
    pixels_down: float
    degrees: float
    enhancement: float
    bits_lost: int


@dataclass(frozen=True, kw_only=True)
class _Policy(Checked):
    num_magnitude_bins: int = 31
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "nearest"
    fill: int | list[int] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_color("fill", self.fill)
        if self.num_magnitude_bins < 2:
            raise ValueError(f"num_magnitude_bins: expected at least 2, got {self.num_magnitude_bins}.")

    def _one(self, image: Image.Image, magnitude: int, most: _Strongest, rng: np.random.Generator) -> Image.Image:
        share = magnitude / (self.num_magnitude_bins - 1)
        signed = share if rng.random() < 0.5 else -share
        resample, color = Image.Resampling[self.interpolation.upper()], color_for(image, self.fill)
        moved = partial(image.transform, image.size, Image.Transform.AFFINE, resample=resample, fillcolor=color)
        factor = 1 + signed * most.enhancement
        operations: list[Callable[[], Image.Image]] = [
            image.copy,
            lambda: moved((1, signed * most.shear, 0, 0, 1, 0)),
            lambda: moved((1, 0, 0, signed * most.shear, 1, 0)),
            lambda: moved((1, 0, math.trunc(signed * most.pixels_across), 0, 1, 0)),
            lambda: moved((1, 0, 0, 0, 1, math.trunc(signed * most.pixels_down))),
            lambda: image.rotate(signed * most.degrees, resample, fillcolor=color),
            lambda: ImageEnhance.Brightness(image).enhance(factor),
            lambda: ImageEnhance.Color(image).enhance(factor),
            lambda: ImageEnhance.Contrast(image).enhance(factor),
            lambda: ImageEnhance.Sharpness(image).enhance(factor),
            lambda: ImageOps.posterize(image, 8 - round(share * most.bits_lost)),
            lambda: ImageOps.solarize(image, math.ceil(255 * (1 - share))),
            lambda: ImageOps.autocontrast(image),
            lambda: ImageOps.equalize(image),
        ]
        return operations[rng.integers(len(operations))]()


@dataclass(frozen=True, kw_only=True)
class RandAugment(_Policy):
    num_ops: int = 2
    magnitude: int = 9

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, most in (("num_ops", 100), ("magnitude", self.num_magnitude_bins - 1)):
            if not 0 <= getattr(self, name) <= most:
                raise ValueError(f"{name}: expected a number from 0 to {most}, got {getattr(self, name)}.")

    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        most = _Strongest(0.3, image.width * 150 / 331, image.height * 150 / 331, 30, 0.9, 4)
        for _ in range(self.num_ops):
            image = self._one(image, self.magnitude, most, rng)
        return image


@dataclass(frozen=True, kw_only=True)
class TrivialAugmentWide(_Policy):
    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        return self._one(image, int(rng.integers(self.num_magnitude_bins)), _Strongest(0.99, 32, 32, 135, 0.99, 6), rng)
