"""The keys of a UNet."""

import math
from dataclasses import dataclass
from typing import Literal

from lightning_wse._checks import check_choice, check_limit, check_rates, check_sizes
from lightning_wse.models._checks import divide
from lightning_wse.models._segmentation._overlap import check_classes

_MOST_LEVELS = 12


@dataclass(kw_only=True)
class UNetConfig:
    """But for `padding`, the defaults are the network of Ronneberger et al. (2015), or in 3-D of Çiçek et al. (2016).

    Args:
        spatial_dims: 2 for images, 3 for volumes.
        num_channels: Of the input.
        num_classes: The background is one of them.
        encoder_filters: The width of each level, from the finest. By default 64 to 1024, or in 3-D 64 to 512.
        padding: `same` classifies every pixel. `valid` is the papers' way, and classifies only the middle.
        norm_layer: Between each convolution and its ReLU. `auto` is none in 2-D, and `batch` in 3-D.
        num_groups: Of the `group` norm. By default 8.
        dropout_rate: At the end of the contracting path.
        class_weights: A factor on the loss of each class's pixels.
        compute_eval_metrics: Whether evaluation also gives Dice, IoU and accuracy.
        eval_ignore_classes: Left out of the means of Dice and IoU.
    """

    spatial_dims: Literal[2, 3] = 2
    num_channels: int = 1
    num_classes: int = 2
    encoder_filters: list[int] | None = None
    padding: Literal["same", "valid"] = "same"
    norm_layer: Literal["auto", "batch", "group", "instance"] | None = "auto"
    num_groups: int | None = None
    dropout_rate: float = 0.0
    class_weights: list[float] | None = None
    compute_eval_metrics: bool = True
    eval_ignore_classes: list[int] | None = None

    @property
    def widths(self) -> list[int]:
        papers = [64, 128, 256, 512, 1024] if self.spatial_dims == 2 else [64, 128, 256, 512]
        return papers if self.encoder_filters is None else list(self.encoder_filters)

    @property
    def norm(self) -> str | None:
        return self.norm_layer if self.norm_layer != "auto" else None if self.spatial_dims == 2 else "batch"

    @property
    def groups(self) -> int:
        return 8 if self.num_groups is None else self.num_groups

    def inner_width(self, width: int) -> int:
        """Between a contracting level's two convolutions. The 3-D paper widens only at the second."""
        return width if self.spatial_dims == 2 else math.ceil(width / 2)

    def check(self) -> None:
        check_choice("spatial_dims", self.spatial_dims, (2, 3))
        check_choice("padding", self.padding, ("same", "valid"))
        check_choice("norm_layer", self.norm_layer, ("auto", "batch", "group", "instance", None))
        check_sizes(num_channels=self.num_channels, num_classes=self.num_classes)
        check_rates(dropout_rate=self.dropout_rate)
        if self.num_classes < 2:
            raise ValueError("num_classes is 1. The background counts too, so use 2 for one kind of object.")
        if len(self.widths) < 2:
            raise ValueError(f"encoder_filters is {self.widths}. Give the widths of at least two levels.")
        check_limit("The length of encoder_filters", len(self.widths), _MOST_LEVELS)
        for width in self.widths:
            check_sizes(encoder_filters=width)
            for each in (width, self.inner_width(width)) if self.norm == "group" else ():
                divide("A width that follows from encoder_filters", each, "num_groups", self.groups)
        if self.num_groups is not None and self.norm != "group":
            raise ValueError("num_groups needs norm_layer: group.")
        weights = self.class_weights
        if weights is not None and not (
            len(weights) == self.num_classes and any(weights) and all(0 <= each < math.inf for each in weights)
        ):
            raise ValueError(f"class_weights is {weights}. Give {self.num_classes} numbers of at least 0, not all 0.")
        check_classes("eval_ignore_classes", self.eval_ignore_classes or (), self.num_classes)
        if self.eval_ignore_classes and not self.compute_eval_metrics:
            raise ValueError("eval_ignore_classes needs compute_eval_metrics: true.")
