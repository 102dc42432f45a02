"""UNet's contracting and expanding paths, in two or three dimensions."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_wse.models._segmentation._config import UNetConfig


def middle(x: Tensor, size: Sequence[int]) -> Tensor:
    """Crops the last axes."""
    for axis, length in enumerate(size, x.dim() - len(size)):
        x = x.narrow(axis, (x.shape[axis] - length) // 2, length)
    return x


def _layer(config: UNetConfig, kind: str, *arguments: Any, **options: Any) -> Any:
    return getattr(nn, f"{kind}{config.spatial_dims}d")(*arguments, **options)


def _initialised(layer: Any, fan_in: int) -> nn.Module:
    """The paper's rule, which keeps the variance through a ReLU."""
    if not layer.weight.is_meta:
        nn.init.normal_(layer.weight, std=math.sqrt(2 / fan_in))
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    return layer


class _Convolution(nn.Module):
    def __init__(self, config: UNetConfig, before: int, after: int) -> None:
        super().__init__()
        # These norms would subtract a bias again.
        bias = config.norm not in ("batch", "instance")
        convolution = _layer(config, "Conv", before, after, 3, padding=int(config.padding == "same"), bias=bias)
        self.conv = _initialised(convolution, before * 3**config.spatial_dims)
        self.norm: nn.Module = nn.Identity()
        if config.norm == "batch":
            self.norm = _layer(config, "BatchNorm", after)
        elif config.norm is not None:
            self.norm = nn.GroupNorm(config.groups if config.norm == "group" else after, after)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.norm(self.conv(x)))


def _pair(config: UNetConfig, *widths: int) -> nn.Sequential:
    return nn.Sequential(*(_Convolution(config, *each) for each in itertools.pairwise(widths)))


class _Expansion(nn.Module):
    def __init__(self, config: UNetConfig, coarse: int, fine: int) -> None:
        super().__init__()
        # Only the 2-D paper narrows as it enlarges.
        enlarged = fine if config.spatial_dims == 2 else coarse
        self.up = _initialised(_layer(config, "ConvTranspose", coarse, enlarged, 2, stride=2), coarse)
        self.convs = _pair(config, fine + enlarged, fine, fine)

    def forward(self, x: Tensor, skipped: Tensor) -> Tensor:
        x = self.up(x)
        return self.convs(torch.cat([middle(skipped, x.shape[2:]), x], 1))


class Network(nn.Module):
    """Maps `[batch, channels, *size]` to logits, `[batch, classes, *size]`. Without padding their size is smaller."""

    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        self.config, widths = config, config.widths
        self.encoder = nn.ModuleList(
            _pair(config, before, config.inner_width(after), after)
            for before, after in itertools.pairwise([config.num_channels, *widths])
        )
        self.pool = _layer(config, "MaxPool", 2)
        self.dropout = nn.Dropout(config.dropout_rate)
        self.decoder = nn.ModuleList(_Expansion(config, *each) for each in itertools.pairwise(reversed(widths)))
        self.classifier = _initialised(_layer(config, "Conv", widths[0], config.num_classes, 1), widths[0])
        # How many pixels, along an axis, one of the coarsest level stands for.
        self._stride = 2 ** len(self.decoder)

    def output_size(self, size: Sequence[int]) -> list[int]:
        if self.config.padding == "same":
            return list(size)
        # Each level takes 4 of its own pixels on the way down, and each but the coarsest 4 more on the way up.
        border = 12 * self._stride - 8
        # Every pooling meets an even size just when the size plus 4 is a multiple of the stride.
        least = border + min(self._stride, 4)
        for length in size:
            if length < least or (length - least) % self._stride:
                raise ValueError(
                    f"The image has the size {list(size)}, but with padding: valid each side must be {least} plus a "
                    f"multiple of {self._stride}. Resize or crop it, or use padding: same."
                )
        return [length - border for length in size]

    def forward(self, image: Tensor) -> Tensor:
        config = self.config
        if image.dim() != 2 + config.spatial_dims or image.shape[1] != config.num_channels:
            raise ValueError(
                f"The images have the shape {list(image.shape)}, but spatial_dims is {config.spatial_dims} and "
                f"num_channels is {config.num_channels}. Give [batch, channels, *size]."
            )
        size, x = self.output_size(image.shape[2:]), image
        lacking = [-length % self._stride for length in reversed(size)]
        if config.padding == "same" and any(lacking):
            x = F.pad(x, [side for each in lacking for side in (each // 2, each - each // 2)])
        skipped = []
        *finer, coarsest = self.encoder
        for level in finer:
            skipped.append(level(x))
            x = self.pool(skipped[-1])
        x = self.dropout(coarsest(x))
        for level in self.decoder:
            x = level(x, skipped.pop())
        return middle(self.classifier(x), size)
