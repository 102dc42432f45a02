"""Labelled images, laid out as ImageNet's are."""

import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_wse._checks import check_at_least, check_switches
from lightning_wse.data._base import DataProcessor, Samples
from lightning_wse.data._lists import resolved
from lightning_wse.data._trial import tried
from lightning_wse.data._vision._folders import labelled_images
from lightning_wse.data._vision._geometry import pair
from lightning_wse.data._vision._images import MODES, read_image
from lightning_wse.data._vision._mixing import Mixing
from lightning_wse.data._vision._transforms import Transforms
from lightning_wse.models._vision._vit import ViTClassifierConfig


class ImageNet1KProcessor(DataProcessor):
    """Describes pairs of images and labels, from any data set in `<data_dir>/<split>/<class>/`.

    In a Model Zoo file, a `vision_transformer` decides `image_size`, `num_channels` and `num_classes`.

    Args:
        data_dir: Holds a folder for each split. Classes are numbered in order of name, as `train` has them.
        split: The folder to read.
        image_size: The height and width that the transforms give.
        num_classes: No label may reach it.
        num_channels: 3 for colour, or 1 for grey.
        transforms: Applied in turn, each `{name, ...}`. With none, images are resized to `image_size`.
        noaugment: Whether to leave out `transforms` and the mixing, and only resize.
        mixup_alpha: Above 0, images are blended by a share from a beta distribution, and labels become probabilities.
        cutmix_alpha: The same for pasting a box of another image.
    """

    def __init__(
        self,
        *,
        data_dir: str | os.PathLike,
        split: str = "train",
        image_size: int | list[int] = 224,
        num_classes: int = 1000,
        num_channels: int = 3,
        transforms: list[dict[str, Any]] | None = None,
        noaugment: bool = False,
        mixup_alpha: float = 0.0,
        cutmix_alpha: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        check_at_least(1, num_classes=num_classes, num_channels=num_channels)
        check_switches(noaugment=noaugment)
        if num_channels not in (1, 3):
            raise ValueError(f"num_channels is {num_channels}, and image files are read with 1 or 3.")
        alphas = {"mixup_alpha": mixup_alpha, "cutmix_alpha": cutmix_alpha}
        for name, alpha in alphas.items():
            if not isinstance(alpha, int | float) or not 0 <= alpha < math.inf:
                raise ValueError(f"{name} must be a number of at least 0, not {alpha!r}.")
        if noaugment:
            given = [name for name, value in {"transforms": transforms, **alphas}.items() if value]
            self._without_effect |= dict.fromkeys(given, "with noaugment")
        self._data_dir, self._split, self._num_classes = data_dir, split, num_classes
        self._shape = (num_channels, *pair("image_size", image_size))
        resize = [{"name": "resize", "size": self._shape[1:]}]
        self._transforms = Transforms(transforms if transforms and not noaugment else resize)
        self._mixing = Mixing(num_classes, **alphas) if any(alphas.values()) and not noaugment else None

    def open(self) -> Samples:
        root = resolved(self._data_dir, "data_dir")
        paths, labels = labelled_images(root, self._split, self._num_classes)
        return tried(_Images(root / self._split, paths, labels, self._shape, self._transforms, self._mixing))

    @classmethod
    def _implied_by(cls, name: str, model: Mapping[str, Any]) -> dict[str, Any]:
        keys = ("image_size", "num_channels", "num_classes") if name == "vision_transformer" else ()
        defaults = ViTClassifierConfig()
        return {key: model.get(key, getattr(defaults, key)) for key in keys}

    def _example(self, model: Any) -> Any:
        return torch.zeros(1, *self._shape), torch.zeros(1, dtype=torch.long)


class _Images(Samples):
    def __init__(
        self,
        folder: Path,
        paths: list[str],
        labels: list[int],
        shape: tuple[int, int, int],
        transforms: Transforms,
        mixing: Mixing | None,
    ) -> None:
        # Arrays, since each forked worker would come to copy a list of a million objects.
        self._paths, self._labels = np.array([os.fsencode(each) for each in paths]), np.array(labels, "<i8")
        self._folder, self._shape, self._transforms, self._mixing = folder, shape, transforms, mixing
        self.needs_whole_batch = mixing is not None

    def __len__(self) -> int:
        return len(self._paths)

    def sample(self, index: int, rng: np.random.Generator) -> tuple[Tensor, int, np.random.Generator]:
        path, where = self._folder / os.fsdecode(self._paths[index]), f"data_dir, sample {index}"
        image = read_image(path, where, MODES[self._shape[0]])
        try:
            pixels = self._transforms(image, rng)
        except ValueError as error:
            raise ValueError(f"{where}: {path}: {error}") from None
        if pixels.shape != self._shape:
            raise ValueError(
                f"{where}: the transforms make {list(pixels.shape[1:])} of {path}, but image_size is "
                f"{list(self._shape[1:])}. Add a crop to that size, or a resize with both sides."
            )
        return pixels, int(self._labels[index]), rng

    def collate(self, samples: Sequence[Any]) -> tuple[Tensor, Tensor]:
        images, labels, rngs = zip(*samples, strict=True)
        batch = torch.stack(images), torch.tensor(labels)
        return batch if self._mixing is None else self._mixing(*batch, rngs[0])

    def fingerprint(self) -> str:
        return hashlib.sha256(self._paths.tobytes() + self._labels.tobytes()).hexdigest()[:16]
