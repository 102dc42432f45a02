"""Transforms that move pixels. Sizes are height, then width."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageOps

from lightning_wse._schema import Checked

Size = int | list[int]
Interpolation = Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"]
_LONGEST_SIDE = 2**14


def pair(name: str, size: Size) -> tuple[int, int]:
    sides = list(size) if isinstance(size, list | tuple) else [size]
    if len(sides) not in (1, 2) or not all(type(each) is int and 1 <= each <= _LONGEST_SIDE for each in sides):
        raise ValueError(f"{name}: expected a side, or a height and a width, from 1 to {_LONGEST_SIDE}; got {size!r}.")
    return sides[0], sides[-1]


def check_range(name: str, bounds: list[float], most: float = math.inf) -> None:
    if len(bounds) != 2 or not 0 < bounds[0] <= bounds[1] <= most or math.isinf(bounds[1]):
        limit = "" if math.isinf(most) else f" and up to {most}"
        raise ValueError(f"{name}: expected two ascending numbers above 0{limit}, got {bounds}.")


def check_color(name: str, color: int | list[int]) -> None:
    if np.size(color) not in (1, 3) or not all(0 <= each <= 255 for each in np.ravel(color)):
        raise ValueError(f"{name}: expected 1 or 3 values from 0 to 255, got {color}.")


def color_for(image: Image.Image, color: int | list[int]) -> Any:
    return Image.new("RGB", (1, 1), tuple(np.resize(color, 3).tolist())).convert(image.mode).getpixel((0, 0))


@dataclass(frozen=True, kw_only=True)
class Sometimes(Checked):
    p: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.p <= 1:
            raise ValueError(f"p: expected a probability from 0 to 1, got {self.p}.")


@dataclass(frozen=True, kw_only=True)
class _Sized(Checked):
    size: Size

    def __post_init__(self) -> None:
        super().__post_init__()
        pair("size", self.size)

    @property
    def shape(self) -> tuple[int, int]:
        return pair("size", self.size)


@dataclass(frozen=True, kw_only=True)
class Resize(_Sized):
    """One number is the shorter side, and the other keeps its proportion, up to `max_size`."""

    interpolation: Interpolation = "bilinear"
    max_size: int | None = None
    antialias: Literal[True] | None = None  # Pillow always does so.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_size is not None and (np.size(self.size) == 2 or self.max_size < self.shape[0]):
            raise ValueError(f"max_size: it needs a size of one number, no larger than itself; got {self.size}.")

    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        height, width = self.shape
        if np.size(self.size) == 1:
            short, long = height, int(height * max(image.size) / min(image.size))
            if self.max_size is not None and long > self.max_size:
                short, long = max(int(self.max_size * short / long), 1), self.max_size
            if short * long > _LONGEST_SIDE**2:
                raise ValueError(f"resize would make {short}x{long} pixels of so narrow an image. Set max_size.")
            height, width = (long, short) if image.width <= image.height else (short, long)
        return image.resize((width, height), Image.Resampling[self.interpolation.upper()])


@dataclass(frozen=True, kw_only=True)
class CenterCrop(_Sized):
    """A smaller image gets a black border."""

    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        height, width = self.shape
        top, left = (
            round(spare / 2) if spare > 0 else -(-spare // 2) for spare in (image.height - height, image.width - width)
        )
        return image.crop((left, top, left + width, top + height))


@dataclass(frozen=True, kw_only=True)
class ResizeCenterCrop(_Sized):
    """As diffusion models prepare images: halved while that leaves enough, scaled to cover `size`, and cropped."""

    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        height, width = self.shape
        while image.height >= 2 * height and image.width >= 2 * width:
            image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
        factor = max(height / image.height, width / image.width)
        image = image.resize((round(image.width * factor), round(image.height * factor)), Image.Resampling.BICUBIC)
        top, left = (image.height - height) // 2, (image.width - width) // 2
        return image.crop((left, top, left + width, top + height))


@dataclass(frozen=True, kw_only=True)
class RandomCrop(_Sized):
    """`padding` is for all sides; for the left and right, then the others; or for left, top, right and bottom."""

    padding: int | list[int] = 0
    pad_if_needed: bool = False
    fill: int | list[int] = 0
    padding_mode: Literal["constant", "edge", "reflect", "symmetric"] = "constant"

    def __post_init__(self) -> None:
        super().__post_init__()
        if np.size(self.padding) not in (1, 2, 4) or not all(0 <= n <= _LONGEST_SIDE for n in np.ravel(self.padding)):
            raise ValueError(f"padding: expected 1, 2 or 4 numbers from 0 to {_LONGEST_SIDE}, got {self.padding}.")
        check_color("fill", self.fill)

    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        height, width = self.shape
        image = self._padded(image, *np.resize(self.padding, 4).tolist())
        across, down = max(width - image.width, 0), max(height - image.height, 0)
        if (across or down) and not self.pad_if_needed:
            raise ValueError(
                f"random_crop cannot cut {height}x{width} out of {image.height}x{image.width}. "
                "Resize first, or set pad_if_needed."
            )
        image = self._padded(image, across, down, across, down)
        top, left = int(rng.integers(image.height - height + 1)), int(rng.integers(image.width - width + 1))
        return image.crop((left, top, left + width, top + height))

    def _padded(self, image: Image.Image, left: int, top: int, right: int, bottom: int) -> Image.Image:
        if self.padding_mode == "constant":
            return ImageOps.expand(image, (left, top, right, bottom), color_for(image, self.fill))
        pixels = np.asarray(image)
        borders = [(top, bottom), (left, right), (0, 0)][: pixels.ndim]
        return Image.fromarray(np.pad(pixels, borders, self.padding_mode))


def random_box(
    height: int, width: int, scale: list[float], ratio: list[float], rng: np.random.Generator
) -> tuple[int, int, int, int] | None:
    """Left, top, right and bottom, of a share of the area and a width over height. None if ten draws do not fit."""
    for _ in range(10):
        area, aspect = height * width * rng.uniform(scale[0], scale[1]), math.exp(rng.uniform(*np.log(ratio)))
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = int(rng.integers(height - rows + 1)), int(rng.integers(width - columns + 1))
            return left, top, left + columns, top + rows
    return None


@dataclass(frozen=True, kw_only=True)
class RandomResizedCrop(_Sized):
    scale: list[float] = field(default_factory=lambda: [0.08, 1.0])
    ratio: list[float] = field(default_factory=lambda: [3 / 4, 4 / 3])
    interpolation: Interpolation = "bilinear"
    antialias: Literal[True] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("scale", self.scale, 1)
        check_range("ratio", self.ratio)

    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        box = random_box(image.height, image.width, self.scale, self.ratio, rng) or self._middle(*image.size)
        return image.crop(box).resize(self.shape[::-1], Image.Resampling[self.interpolation.upper()])

    def _middle(self, width: int, height: int) -> tuple[int, int, int, int]:
        rows = max(min(height, round(width / self.ratio[0])), 1)
        columns = max(min(width, round(height * self.ratio[1])), 1)
        top, left = (height - rows) // 2, (width - columns) // 2
        return left, top, left + columns, top + rows


@dataclass(frozen=True, kw_only=True)
class RandomHorizontalFlip(Sometimes):
    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < self.p else image


@dataclass(frozen=True, kw_only=True)
class RandomVerticalFlip(Sometimes):
    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if rng.random() < self.p else image


@dataclass(frozen=True, kw_only=True)
class ExpandToSquare(Checked):
    background_color: int | list[int] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_color("background_color", self.background_color)

    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        side = max(image.size)
        square = Image.new(image.mode, (side, side), color_for(image, self.background_color))
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return square
