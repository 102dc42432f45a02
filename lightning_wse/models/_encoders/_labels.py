"""Checked labels, and the metric of a tagger."""

from collections.abc import Sequence

from torch import Tensor
from torchmetrics.classification import MulticlassF1Score

from lightning_wse.data._lists import read_labels
from lightning_wse.models._checks import check_indices
from lightning_wse.models._encoders._encoder import Batch, shaped
from lightning_wse.models._loss import NO_LABEL


def weighted_labels(
    batch: Batch, mask_name: str, shape: Sequence[int], size_name: str, size: int
) -> tuple[Tensor, Tensor]:
    """The labels and their weights. A label of -100 has none, and whatever has none becomes 0."""
    labels = shaped(batch, "labels", *shape)
    weights = (labels != NO_LABEL) * (shaped(batch, mask_name, *shape) if mask_name in batch else 1)
    labels = labels.masked_fill(weights == 0, 0)
    check_indices("labels", labels, size_name, size)
    return labels, weights


def entity_labels(label_vocab_file: str, num_classes: int) -> list[int]:
    """The ids of the labels that begin or continue an entity."""
    ids = read_labels(label_vocab_file, num_classes)
    if not (found := sorted({each for label, each in ids.items() if label.startswith(("B", "I"))})):
        raise ValueError(
            f"label_vocab_file: {label_vocab_file} has no label that starts with B or I, and the F1 score is over "
            "those. Give it to the data processor alone, to score all labels."
        )
    return found


class MacroF1(MulticlassF1Score):
    """The mean F1 score of some of the classes. A mistake for any other class still counts against them."""

    def __init__(self, num_classes: int, scored: Sequence[int]) -> None:
        super().__init__(num_classes, average="none", ignore_index=NO_LABEL, validate_args=False)
        self.scored = list(scored)

    def compute(self) -> Tensor:
        return super().compute()[self.scored].mean()
