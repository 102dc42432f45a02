"""Changes of geometry that an image, `[channels, *size]`, and its labels, `[*size]`, undergo together."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_wse.models._loss import NO_LABEL

# Along each axis, as in the UNet paper.
_CONTROL_POINTS = 3


def resized(image: Tensor, labels: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    is_flat = len(size) == 2
    image = F.interpolate(image[None], [*size], mode="bilinear" if is_flat else "trilinear", antialias=is_flat)[0]
    return image, F.interpolate(labels[None, None].float(), [*size], mode="nearest-exact")[0, 0].long()


def window(whole: Sequence[int], size: Sequence[int], rng: np.random.Generator | None) -> tuple[slice, ...]:
    """In the middle, without ``rng``. It is smaller where the whole is."""
    spare = [max(have - want, 0) for have, want in zip(whole, size, strict=True)]
    starts = [each // 2 if rng is None else int(rng.integers(each + 1)) for each in spare]
    return tuple(slice(start, start + length) for start, length in zip(starts, size, strict=True))


def padded(image: Tensor, labels: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    lacking = [want - have for have, want in zip(labels.shape, size, strict=True)]
    sides = [side for each in reversed(lacking) for side in (each // 2, each - each // 2)]
    return F.pad(image, sides), F.pad(labels, sides, value=NO_LABEL)


def flipped(image: Tensor, labels: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    axes = [axis for axis in range(-labels.dim(), 0) if rng.random() < 0.5]
    return image.flip(axes), labels.flip(axes)


def deformed(image: Tensor, labels: Tensor, deviation: float, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Random shifts on a coarse grid, spread smoothly over the pixels. What comes in from outside is mirrored."""
    dims, size = labels.dim(), labels.shape
    coarse = torch.from_numpy(rng.normal(0, deviation, (1, dims, *[_CONTROL_POINTS] * dims))).float()
    shifts = F.interpolate(coarse, size, mode="bicubic" if dims == 2 else "trilinear", align_corners=True)[0]
    places = torch.meshgrid(*(torch.arange(length) + 0.5 for length in size), indexing="ij")
    # Torch wants coordinates from -1 to 1, and the last axis first.
    grid = torch.stack([2 * (places[axis] + shifts[axis]) / size[axis] - 1 for axis in reversed(range(dims))], -1)

    def moved(x: Tensor, mode: str) -> Tensor:
        return F.grid_sample(x[None], grid[None], mode, "reflection", align_corners=False)[0]

    return moved(image, "bilinear"), moved(labels[None].float(), "nearest")[0].long()
