"""How well predicted regions overlap the labelled ones, over many batches and ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_wse._checks import check_sizes
from lightning_wse.models._checks import check_indices


def check_classes(name: str, classes: Sequence[int], num_classes: int) -> None:
    if not {*classes} < {*range(num_classes)}:
        raise ValueError(f"{name} is {list(classes)}. List some, but not all, of the classes 0 to {num_classes - 1}.")


class _Overlap(Metric):
    full_state_update = False
    higher_is_better = True
    # For each class, the pixels that are both labelled and predicted as it, and the sum of the two regions' sizes.
    common: Tensor
    sizes: Tensor

    def __init__(self, num_classes: int, ignore_classes: Sequence[int] = ()) -> None:
        """
        Args:
            num_classes: Labels and predictions are below this. A pixel with a negative label does not count.
            ignore_classes: Left out of the mean, as the background often is.
        """
        check_sizes(num_classes=num_classes)
        check_classes("ignore_classes", ignore_classes, num_classes)
        # The states are real even in a model on the meta device.
        with torch.device("cpu"):
            super().__init__()
            for name in ("common", "sizes"):
                self.add_state(name, torch.zeros(num_classes, dtype=torch.int64), dist_reduce_fx="sum")
        self.num_classes = num_classes
        self._scored = [each for each in range(num_classes) if each not in ignore_classes]

    def update(self, predictions: Tensor, labels: Tensor) -> None:
        """Both hold a class for each pixel."""
        if predictions.shape != labels.shape:
            raise ValueError(
                f"predictions have the shape {list(predictions.shape)}, and labels {list(labels.shape)}. "
                "Give a class for each pixel, such as logits.argmax(1)."
            )
        predictions, labels = predictions[labels >= 0], labels[labels >= 0]
        both = torch.cat([predictions, labels])
        check_indices("the predictions or labels", both, "num_classes", self.num_classes)
        # Not in place, since a state may have been made in inference mode.
        self.common = self.common + labels[predictions == labels].bincount(minlength=self.num_classes)
        self.sizes = self.sizes + both.bincount(minlength=self.num_classes)

    def _mean(self, parts: Tensor, wholes: Tensor) -> Tensor:
        """A class that was neither labelled nor predicted gives 0 / 0, and is left out."""
        return (parts / wholes)[self._scored].nanmean()


class DiceCoefficientMetric(_Overlap):
    """Twice the intersection over the sum of the sizes, for each class over all pixels, and then their mean."""

    def compute(self) -> Tensor:
        return self._mean(2 * self.common, self.sizes)


class MeanIOUMetric(_Overlap):
    """The intersection over the union, for each class over all pixels, and then their mean."""

    def compute(self) -> Tensor:
        return self._mean(self.common, self.sizes - self.common)
