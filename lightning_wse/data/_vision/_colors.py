"""Transforms that change a picture's colours."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from lightning_wse.data._vision._geometry import Sometimes, check_range

_ENHANCERS = {
    "brightness": ImageEnhance.Brightness,
    "contrast": ImageEnhance.Contrast,
    "saturation": ImageEnhance.Color,
}


@dataclass(frozen=True, kw_only=True)
class ColorJitter(Sometimes):
    """Each is the largest change, or the range of the factor. For `hue` it is a share of the colour circle."""

    p: float = 1.0
    brightness: float | list[float] = 0.0
    contrast: float | list[float] = 0.0
    saturation: float | list[float] = 0.0
    hue: float | list[float] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in (*_ENHANCERS, "hue"):
            bounds, (least, most) = self._range(name), (-0.5, 0.5) if name == "hue" else (0, 100)
            if len(bounds) != 2 or not least <= bounds[0] <= bounds[1] <= most:
                raise ValueError(f"{name}: {getattr(self, name)} gives no ascending range from {least} to {most}.")

    def _range(self, name: str) -> list[float]:
        given = getattr(self, name)
        if isinstance(given, list):
            return given
        return [-given, given] if name == "hue" else [max(1 - given, 0), 1 + given]

    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        if rng.random() >= self.p:
            return image
        for name in rng.permutation([*_ENHANCERS, "hue"]):
            low, high = self._range(name)
            amount = rng.uniform(low, high)
            if name != "hue":
                image = _ENHANCERS[name](image).enhance(amount)
            elif amount and image.mode == "RGB":
                hue, *others = image.convert("HSV").split()
                turned = hue.point([(each + round(amount * 255)) % 256 for each in range(256)])
                image = Image.merge("HSV", [turned, *others]).convert("RGB")
        return image


@dataclass(frozen=True, kw_only=True)
class RandomGrayScale(Sometimes):
    p: float = 0.1

    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        return image.convert("L").convert(image.mode) if rng.random() < self.p else image


@dataclass(frozen=True, kw_only=True)
class RandomSolarize(Sometimes):
    threshold: int = 128

    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        return ImageOps.solarize(image, self.threshold) if rng.random() < self.p else image


@dataclass(frozen=True, kw_only=True)
class RandomBlur(Sometimes):
    radius_min: float = 0.1
    radius_max: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("radius_min and radius_max", [self.radius_min, self.radius_max], 1000)

    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        if rng.random() >= self.p:
            return image
        return image.filter(ImageFilter.GaussianBlur(rng.uniform(self.radius_min, self.radius_max)))
