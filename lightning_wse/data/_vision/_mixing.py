"""Mixup and CutMix. Each blends every image of a batch with the one before it, by one share for the batch."""

import math
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor


class Mixing(NamedTuple):
    num_classes: int
    mixup_alpha: float
    cutmix_alpha: float

    def __call__(self, images: Tensor, labels: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """The labels become a probability for each class. With both alphas, each method takes half the batches."""
        others = images.roll(1, 0)
        if self.mixup_alpha and (not self.cutmix_alpha or rng.random() < 0.5):
            share = float(rng.beta(self.mixup_alpha, self.mixup_alpha))
            images.lerp_(others, share)
        else:
            side = math.sqrt(rng.beta(self.cutmix_alpha, self.cutmix_alpha))
            rows, columns = (_span(length, side, rng) for length in images.shape[2:])
            images[..., rows, columns] = others[..., rows, columns]
            # Of the box as the borders have cut it.
            share = images[0, 0, rows, columns].numel() / images[0, 0].numel()
        own = F.one_hot(labels, self.num_classes).float()
        return images, own.lerp(own.roll(1, 0), share)


def _span(length: int, share: float, rng: np.random.Generator) -> slice:
    middle, half = int(rng.integers(length)), int(share * length / 2)
    return slice(max(middle - half, 0), middle + half)
