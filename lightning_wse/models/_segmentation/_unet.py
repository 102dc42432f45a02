"""UNet with its loss and metrics."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from lightning_wse.models._checks import check_indices
from lightning_wse.models._loss import NUM_TOKENS, ratio
from lightning_wse.models._metrics import AccuracyMetric
from lightning_wse.models._segmentation._config import UNetConfig
from lightning_wse.models._segmentation._network import Network, middle
from lightning_wse.models._segmentation._overlap import DiceCoefficientMetric, MeanIOUMetric
from lightning_wse.models._zoo_model import ZooModel, entries


class UNet(ZooModel):
    """Classifies each pixel of an image or a volume. `model(image)` gives the logits."""

    config: UNetConfig

    def __init__(self, **keys: Any) -> None:
        super().__init__(UNetConfig(**keys))
        self.config.check()
        self.model = Network(self.config)
        self._bears_splitting = self.config.norm != "batch"

    def forward(self, batch: Mapping[str, Tensor], *, num_tokens: Tensor | None = None) -> Tensor:
        """The weighted mean of the pixels' cross-entropy.

        Args:
            batch: `image` is `[batch, channels, *size]`. `label` is `[batch, *size]`, and negative for a pixel that
                has none. `weight`, if it is there, has a factor for each pixel.
            num_tokens: Replaces the sum of the weights as the divisor.
        """
        labels, weights = self._targets(batch)
        logits = self.model(batch["image"])
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if not self.training and self._metrics:
            predictions = logits.argmax(1)
            self._update("eval/dice", predictions, labels)
            self._update("eval/mean_iou", predictions, labels)
            self._update("eval/accuracy", predictions, labels, labels >= 0)
        losses = F.cross_entropy(logits, labels.clamp(min=0), reduction="none")
        count = batch.get(NUM_TOKENS, num_tokens)
        return ratio((losses * weights).sum(), weights.sum() if count is None else count)

    def _targets(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The labels and weights of the pixels that get logits."""
        image, labels = entries(batch, "image", "label")
        for name in ("label", "weight"):
            if name in batch and batch[name].shape != image.shape[:1] + image.shape[2:]:
                raise ValueError(
                    f"{name} has the shape {list(batch[name].shape)}, and image {list(image.shape)}. "
                    "Give it the image's shape, without the channels."
                )
        check_indices("label", labels.clamp(min=0), "num_classes", self.config.num_classes)
        size = self.model.output_size(image.shape[2:])
        labels = middle(labels, size).long()
        weights = (labels >= 0).float()
        if self.config.class_weights is not None:
            weights = weights * weights.new_tensor(self.config.class_weights)[labels.clamp(min=0)]
        return labels, weights * middle(batch["weight"], size) if "weight" in batch else weights

    def _count_of(self, batch: Any) -> Tensor:
        return self._targets(batch)[1].sum()

    def _new_metrics(self) -> dict[str, Metric]:
        if not self.config.compute_eval_metrics:
            return {}
        classes = self.config.num_classes, self.config.eval_ignore_classes or ()
        return {
            "eval/dice": DiceCoefficientMetric(*classes),
            "eval/mean_iou": MeanIOUMetric(*classes),
            "eval/accuracy": AccuracyMetric(),
        }
