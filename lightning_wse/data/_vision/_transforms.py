"""A list of image transforms, as a Model Zoo file gives it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_wse._schema import Checked, filled, unknown
from lightning_wse.data._vision import _colors, _geometry, _policies


@dataclass(frozen=True)
class _ToTensor:
    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Tensor:
        pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous()
        return pixels.float() / 255 if pixels.dtype == torch.uint8 else pixels.float()


@dataclass(frozen=True, kw_only=True)
class _Normalize(Checked):
    mean: float | list[float]
    std: float | list[float]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not np.isfinite(self.mean).all():
            raise ValueError(f"mean: expected finite numbers, got {self.mean}.")
        if not all(0 < each < math.inf for each in np.ravel(self.std)):
            raise ValueError(f"std: expected numbers above 0, got {self.std}.")

    def __call__(self, pixels: Tensor, rng: np.random.Generator) -> Tensor:
        mean, std = (torch.tensor(each, dtype=pixels.dtype).view(-1, 1, 1) for each in (self.mean, self.std))
        if not {len(mean), len(std)} <= {1, len(pixels)}:
            raise ValueError(
                f"normalize has {len(mean)} means and {len(std)} deviations for {len(pixels)} channels. "
                "Give one for each."
            )
        return (pixels - mean) / std


@dataclass(frozen=True, kw_only=True)
class _RandomErase(_geometry.Sometimes):
    scale: list[float] = field(default_factory=lambda: [0.02, 0.33])
    ratio: list[float] = field(default_factory=lambda: [0.3, 3.3])
    value: float | Literal["random"] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _geometry.check_range("scale", self.scale, 1)
        _geometry.check_range("ratio", self.ratio)

    def __call__(self, pixels: Tensor, rng: np.random.Generator) -> Tensor:
        ratio = [1 / each for each in reversed(self.ratio)]  # This one is height over width.
        _, height, width = pixels.shape
        if rng.random() < self.p and (box := _geometry.random_box(height, width, self.scale, ratio, rng)):
            part = pixels[:, box[1] : box[3], box[0] : box[2]]
            part[:] = torch.from_numpy(rng.standard_normal(part.shape)) if self.value == "random" else self.value
        return pixels


_OF_PICTURES: dict[str, type] = {
    "resize": _geometry.Resize,
    "center_crop": _geometry.CenterCrop,
    "resize_center_crop_pil_image": _geometry.ResizeCenterCrop,
    "random_crop": _geometry.RandomCrop,
    "random_resized_crop": _geometry.RandomResizedCrop,
    "random_horizontal_flip": _geometry.RandomHorizontalFlip,
    "random_vertical_flip": _geometry.RandomVerticalFlip,
    "expand_to_square": _geometry.ExpandToSquare,
    "color_jitter": _colors.ColorJitter,
    "color_jitter_with_prob": _colors.ColorJitter,
    "random_gray_scale": _colors.RandomGrayScale,
    "random_solarize": _colors.RandomSolarize,
    "random_gaussian_blur_random_radius": _colors.RandomBlur,
    "randaug": _policies.RandAugment,
    "trivialaug_wide": _policies.TrivialAugmentWide,
    "to_tensor": _ToTensor,
}
_OF_TENSORS: dict[str, type] = {"normalize": _Normalize, "random_erase": _RandomErase}
_BY_NAME = _OF_PICTURES | _OF_TENSORS


class Transforms:
    """From a picture to fp32 `[channels, height, width]`. A list without `to_tensor` ends in it.

    Each item is `{name, ...}`, and is checked here. ``key`` is the setting's name, for messages.
    """

    def __init__(self, specs: Sequence[Mapping[str, Any]] | None, key: str = "transforms") -> None:
        if not isinstance(specs, list | tuple | None):
            raise ValueError(f"{key}: expected a list of transforms, got {specs!r:.80}")
        self._steps: list[Callable[[Any, np.random.Generator], Any]] = []
        for index, spec in enumerate(specs or ()):
            path = f"{key}[{index}]"
            if not isinstance(spec, Mapping) or "name" not in spec:
                raise ValueError(f"{path}: expected a mapping with a name, got {spec!r:.80}")
            options = dict(spec)
            if (name := str(options.pop("name")).lower()) not in _BY_NAME:
                raise unknown(f"{path}.name", name, _BY_NAME, f"transform {name!r}")
            if (name in _OF_TENSORS) != (_ToTensor() in self._steps):
                raise ValueError(f"{path}: {name} must come {'after' if name in _OF_TENSORS else 'before'} to_tensor.")
            self._steps.append(filled(_BY_NAME[name], options, path))
        if _ToTensor() not in self._steps:
            self._steps.append(_ToTensor())

    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Tensor:
        """All that is random comes from ``rng``."""
        result: Any = image
        for step in self._steps:
            result = step(result, rng)
        return result
