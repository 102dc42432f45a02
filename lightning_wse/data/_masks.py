"""Reads an image or a volume, and the mask that gives its pixels' classes."""

import dataclasses
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_wse.data._arrays import read_npy
from lightning_wse.data._vision._images import MODES, read_image, read_stack
from lightning_wse.models._loss import NO_LABEL


@dataclasses.dataclass(frozen=True)
class Reader:
    spatial_dims: int
    num_channels: int
    num_classes: int
    mask_values: list[int] | None
    ignore_index: int | None

    def stored(self, image_path: Path, mask_path: Path) -> tuple[np.ndarray, np.ndarray]:
        """`[channels, *size]` and `[*size]`. The values are checked later, so that a crop reads only its part."""
        image = read_npy(image_path) if _is_array(image_path) else self._picture(image_path)
        mask = read_npy(mask_path) if _is_array(mask_path) else self._painted(mask_path)
        shape = list(image.shape)
        image = image[None] if image.ndim == self.spatial_dims else image
        if image.ndim != self.spatial_dims + 1 or len(image) != self.num_channels:
            raise ValueError(
                f"{image_path} has the shape {shape}, but spatial_dims is {self.spatial_dims} and num_channels is "
                f"{self.num_channels}. The channels come first, and a single one may be left out."
            )
        if mask.shape not in (image.shape[1:], (1, *image.shape[1:])):
            raise ValueError(
                f"{mask_path} has the size {list(mask.shape)}, and its image {list(image.shape[1:])}. "
                "A mask needs one class for each pixel."
            )
        return image, mask.reshape(image.shape[1:])

    def _pages(self, path: Path, mode: str | None) -> tuple[np.ndarray, str]:
        """`[channels, *size]`, and pillow's name for what the channels are."""
        is_flat = self.spatial_dims == 2
        pages = [read_image(path, "data_dir", mode)] if is_flat else read_stack(path, "data_dir", mode)
        values = np.stack([np.atleast_3d(np.asarray(each)) for each in pages])
        return np.moveaxis(values[0] if is_flat else values, -1, 0), pages[0].mode

    def _picture(self, path: Path) -> np.ndarray:
        if self.num_channels not in MODES:
            raise ValueError(f"{path}: num_channels is {self.num_channels}, and more than 4 need .npy files.")
        values, mode = self._pages(path, None)
        # Microscopes and scanners need their whole depth.
        if self.num_channels == 1 and mode.startswith(("I", "F")):
            return values.astype(np.float32) / (65535 if mode.startswith("I;16") else 1)
        if mode != MODES[self.num_channels]:
            values, _ = self._pages(path, MODES[self.num_channels])
        return values.astype(np.float32) / 255

    def _painted(self, path: Path) -> np.ndarray:
        """A palette's indices, or grey values, which editors often save as three equal channels."""
        values, mode = self._pages(path, None)
        if (values[: -1 if mode.endswith("A") else None] != values[0]).any():
            raise ValueError(f"{path} is a mask in colour. Save it in grey or with a palette, with a value a class.")
        return values[0]

    def pixels(self, image: np.ndarray, path: Path) -> Tensor:
        if not np.isfinite(image).all():
            raise ValueError(f"{path} holds NaN or infinity. Replace those values.")
        return torch.from_numpy(np.array(image, np.float32, order="C"))

    def labels(self, mask: np.ndarray, path: Path) -> Tensor:
        classes = {value: index for index, value in enumerate(self.mask_values or range(self.num_classes))}
        classes |= {} if self.ignore_index is None else {self.ignore_index: NO_LABEL}
        mask = np.where(mask, 1, 0) if mask.dtype == bool else mask  # Pillow's true is not numpy's, bit for bit.
        values = np.unique(mask)
        for value in (each for each in values.tolist() if each not in classes):
            allowed = f"mask_values is {self.mask_values}" if self.mask_values else f"num_classes is {self.num_classes}"
            raise ValueError(
                f"{path} has the label {value}, but {allowed}. Correct that or the mask, list each class's value in "
                "mask_values, or name the value of unlabelled pixels in ignore_index."
            )
        table = np.array([classes[each] for each in values.tolist()], np.int64)
        return torch.from_numpy(table[values.searchsorted(mask)])


def _is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"
