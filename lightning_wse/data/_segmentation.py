"""Images or volumes with a class for each pixel."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lightning_wse._checks import check_at_least, check_switches
from lightning_wse.data import _warping
from lightning_wse.data._base import DataProcessor, Samples
from lightning_wse.data._folders import digest, names_in
from lightning_wse.data._lists import resolved
from lightning_wse.data._masks import Reader
from lightning_wse.data._trial import tried
from lightning_wse.data._vision._images import STACK_SUFFIXES, SUFFIXES
from lightning_wse.models._segmentation._config import UNetConfig

_LAYOUT = "<data_dir>/<split>/images/NAME.* with masks/NAME.* beside it"
_MOST_PIXELS = 2**30


class SegmentationDataProcessor(DataProcessor):
    """Describes batches of `image`, `[batch, channels, *size]`, and `label`, `[batch, *size]`.

    Args:
        data_dir: Holds `images` and `masks`, whose files pair up by name, whatever their suffixes.
        split: A subfolder of `data_dir` that holds the two instead.
        spatial_dims: 2 for images or `.npy` files, 3 for volumes as `.npy` files or TIFF stacks.
        num_channels: Image files are converted to so many. An array has them first, or leaves out a single one.
        num_classes: A mask's values are below this.
        mask_values: The value that the masks have for each class, such as `[0, 255]`.
        ignore_index: The value of pixels without a label.
        image_size: Everything is first resized to this.
        crop_size: Then this much is cut out. What is smaller is padded with unlabelled pixels.
        random_crop: Whether the cut is anywhere, and not in the middle.
        random_flip: Whether each axis is mirrored half of the time.
        elastic_deformation: The standard deviation, in pixels, of smooth random shifts.
        mean: Subtracted from the pixels: one number, or one for each channel. Image files have values from 0 to 1.
        std: Then divides them.
    """

    def __init__(
        self,
        *,
        data_dir: str | os.PathLike,
        split: str | None = None,
        spatial_dims: Literal[2, 3] = 2,
        num_channels: int = 1,
        num_classes: int = 2,
        mask_values: list[int] | None = None,
        ignore_index: int | None = None,
        image_size: list[int] | None = None,
        crop_size: list[int] | None = None,
        random_crop: bool = False,
        random_flip: bool = False,
        elastic_deformation: float = 0.0,
        mean: float | list[float] = 0.0,
        std: float | list[float] = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        check_at_least(1, num_channels=num_channels, num_classes=num_classes)
        check_switches(random_crop=random_crop, random_flip=random_flip)
        if spatial_dims not in (2, 3):
            raise ValueError(f"spatial_dims must be 2 or 3, not {spatial_dims!r}.")
        if mask_values is not None and not len(mask_values) == len({*mask_values}) == num_classes:
            raise ValueError(f"mask_values is {mask_values}. Give a different value for each of {num_classes} classes.")
        for name, size in (("image_size", image_size), ("crop_size", crop_size)):
            if size is not None:
                _check_size(name, size, spatial_dims)
        if random_crop and crop_size is None:
            raise ValueError("random_crop needs crop_size.")
        if not 0 <= elastic_deformation < math.inf:
            raise ValueError(f"elastic_deformation must be at least 0, not {elastic_deformation!r}.")
        self._data_dir, self._split = data_dir, split
        self._reader = Reader(spatial_dims, num_channels, num_classes, mask_values, ignore_index)
        scaling = self._by_channel("mean", mean, -math.inf), self._by_channel("std", std, 0)
        self._steps = _Steps(image_size, crop_size, random_crop, random_flip, elastic_deformation, *scaling)

    def _by_channel(self, name: str, given: float | list[float], above: float) -> np.ndarray:
        values, channels = np.array(given, np.float32), self._reader.num_channels
        if values.size not in (1, channels) or not ((above < values) & (values < math.inf)).all():
            kind = "positive" if above == 0 else "finite"
            raise ValueError(f"{name} is {given}. Give a {kind} number, or one for each of {channels} channels.")
        return values.reshape(-1, *[1] * self._reader.spatial_dims)

    def open(self) -> Samples:
        folder = resolved(self._data_dir, "data_dir") / (self._split or "")
        suffixes = {".npy", *(SUFFIXES if self._reader.spatial_dims == 2 else STACK_SUFFIXES)}
        images, masks = (_by_stem(folder / each, suffixes) for each in ("images", "masks"))
        for own, others, missing in ((images, masks, "masks"), (masks, images, "images")):
            if alone := [path for stem, path in own.items() if stem not in others]:
                raise FileNotFoundError(
                    f"{alone[0]} has no file {alone[0].stem}.* in {folder / missing} ({len(alone):,} in all lack one). "
                    "Restore it, or remove both."
                )
        pairs = [(path, masks[stem]) for stem, path in images.items()]
        # Whole, since a crop may miss the values that show a wrong setting.
        self._reader.labels(self._reader.stored(*pairs[0])[1], pairs[0][1])
        return tried(_Pairs(pairs, self._reader, self._steps))

    @classmethod
    def _implied_by(cls, name: str, model: Mapping[str, Any]) -> dict[str, Any]:
        keys = ("spatial_dims", "num_channels", "num_classes") if name == "unet" else ()
        return {key: model.get(key, getattr(UNetConfig, key)) for key in keys}

    def _example(self, model: Any) -> dict[str, Tensor] | None:
        if (size := self._steps.crop_size or self._steps.image_size) is None:
            return None
        image = torch.empty(1, self._reader.num_channels, *size, device="meta")
        return {"image": image, "label": image.new_empty(1, *size, dtype=torch.long)}


def _check_size(name: str, size: Any, dims: int) -> None:
    if not isinstance(size, (list, tuple)) or len(size) != dims:
        raise ValueError(f"{name} is {size!r}, but spatial_dims is {dims}. Give a length for each axis.")
    for length in size:
        check_at_least(1, **{name: length})
    if math.prod(size) > _MOST_PIXELS:
        raise ValueError(f"{name} is {size}, and the limit is {_MOST_PIXELS:,} pixels.")


def _by_stem(folder: Path, suffixes: set[str]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in (folder / name for name in names_in(folder, suffixes, _LAYOUT)):
        if found.setdefault(path.stem, path) != path:
            raise ValueError(f"{found[path.stem]} and {path.name} differ only in their suffixes. Remove one.")
    if not found:
        kinds = ", ".join(sorted(suffixes))
        raise FileNotFoundError(f"data_dir: {folder} has no file of the kinds {kinds}. Subfolders are not searched.")
    return found


@dataclasses.dataclass(frozen=True)
class _Steps:
    image_size: list[int] | None
    crop_size: list[int] | None
    random_crop: bool
    random_flip: bool
    elastic_deformation: float
    mean: np.ndarray
    std: np.ndarray

    def window(self, size: Sequence[int], rng: np.random.Generator) -> tuple[slice, ...]:
        return _warping.window(size, self.crop_size or size, rng if self.random_crop else None)


class _Pairs(Samples):
    def __init__(self, pairs: list[tuple[Path, Path]], reader: Reader, steps: _Steps) -> None:
        self._pairs, self._reader, self._steps = pairs, reader, steps

    def __len__(self) -> int:
        return len(self._pairs)

    def sample(self, index: int, rng: np.random.Generator) -> tuple[Path, Tensor, Tensor]:
        (path, mask_path), reader, steps = self._pairs[index], self._reader, self._steps
        stored, mask = reader.stored(path, mask_path)
        if steps.image_size is None:
            cut = steps.window(mask.shape, rng)
            image, labels = reader.pixels(stored[(slice(None), *cut)], path), reader.labels(mask[cut], mask_path)
        else:
            whole = reader.pixels(stored, path), reader.labels(mask, mask_path)
            image, labels = _warping.resized(*whole, steps.image_size)
            cut = steps.window(steps.image_size, rng)
            image, labels = image[(slice(None), *cut)], labels[cut]
        image = (image - torch.from_numpy(steps.mean)) / torch.from_numpy(steps.std)
        if steps.elastic_deformation:
            image, labels = _warping.deformed(image, labels, steps.elastic_deformation, rng)
        if steps.random_flip:
            image, labels = _warping.flipped(image, labels, rng)
        return path, *_warping.padded(image, labels, steps.crop_size or labels.shape)

    def collate(self, samples: Sequence[tuple[Path, Tensor, Tensor]]) -> dict[str, Tensor]:
        paths, images, labels = zip(*samples, strict=True)
        for path, each in zip(paths, labels, strict=True):
            if each.shape != labels[0].shape:
                raise ValueError(
                    f"{path} has the size {list(each.shape)}, and {paths[0]} has {list(labels[0].shape)}. "
                    "A batch needs one size: set image_size or crop_size."
                )
        return {"image": torch.stack(images), "label": torch.stack(labels)}

    def fingerprint(self) -> str:
        return digest(path.stem for path, _ in self._pairs)
