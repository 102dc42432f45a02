"""A language model's metrics, over many batches and ranks."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_wse._checks import check_positive
from lightning_wse.models._loss import ratio
from lightning_wse.models._token_bytes import read_token_bytes


class _Ratio(Metric):
    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self) -> None:
        # The states are real even in a model on the meta device.
        with torch.device("cpu"):
            super().__init__()
            self.add_state("total", torch.zeros((), dtype=torch.float32), dist_reduce_fx="sum")
            self.add_state("count", torch.zeros((), dtype=torch.float32), dist_reduce_fx="sum")

    def _add(self, total: Tensor, count: Tensor) -> None:
        if self.device != total.device:
            self.to(total.device)
        # Not in place, since a state may have been made in inference mode.
        self.total = self.total + total.sum(dtype=torch.float32)
        self.count = self.count + count.sum(dtype=torch.float32)

    def compute(self) -> Tensor:
        return ratio(self.total, self.count)


class PerplexityMetric(_Ratio):
    """The exponential of the masked cross-entropy for each token whose mask is not 0."""

    higher_is_better = False

    def update(self, token_losses: Tensor, mask: Tensor) -> None:
        """`token_losses` is each token's cross-entropy times its mask."""
        self._add(token_losses, mask > 0)

    def compute(self) -> Tensor:
        return super().compute().exp()


class AccuracyMetric(_Ratio):
    """The share of predictions that equal their labels, weighted by the mask."""

    higher_is_better = True

    def update(self, predictions: Tensor, labels: Tensor, mask: Tensor) -> None:
        self._add((predictions == labels) * mask, mask)


class BitsPerByteMetric(_Ratio):
    """Cross-entropy in bits for each byte of text, which compares models across tokenizers.

    Args:
        token_bytes: Each token's length in bytes, or their mean over the data.
    """

    higher_is_better = False

    def __init__(self, token_bytes: float | Sequence[int]) -> None:
        super().__init__()
        # Neither a state, which ranks would sum, nor a buffer, which a cast would round.
        self._lengths = torch.as_tensor(token_bytes, dtype=torch.float32, device="cpu")

    def update(self, token_losses: Tensor, labels: Tensor, mask: Tensor) -> None:
        """`token_losses` is each token's cross-entropy times its mask."""
        lengths = self._lengths = self._lengths.to(labels.device)
        if lengths.ndim:
            lengths = lengths[labels.long().masked_fill(mask == 0, 0)]
        self._add(token_losses / math.log(2), lengths * mask)


class EvalMetrics:
    """The metrics of one data set. Not a module, so that no cast of the model rounds the sums."""

    def __init__(self, token_bytes: float | Sequence[int] | None) -> None:
        self.perplexity = PerplexityMetric()
        self.accuracy = AccuracyMetric()
        self.bits_per_byte = None if token_bytes is None else BitsPerByteMetric(token_bytes)

    def update(self, predictions: Tensor, token_losses: Tensor, labels: Tensor, mask: Tensor) -> None:
        self.perplexity.update(token_losses, mask)
        self.accuracy.update(predictions, labels, mask)
        if self.bits_per_byte is not None:
            self.bits_per_byte.update(token_losses, labels, mask)

    def named(self, prefix: str, perplexity: str = "perplexity") -> dict[str, Metric]:
        metrics = {perplexity: self.perplexity, "accuracy": self.accuracy, "bits_per_byte": self.bits_per_byte}
        return {prefix + name: metric for name, metric in metrics.items() if metric is not None}


class TokenBytes:
    """The `token_bytes` argument. A file is read when first needed, since a constructor touches none."""

    def __init__(self, given: float | Sequence[int] | str | None, vocab_size: int) -> None:
        if isinstance(given, int | float):
            check_positive(token_bytes=given)
        elif given is not None and not isinstance(given, str) and (len(given) != vocab_size or min(given) < 0):
            raise ValueError(f"token_bytes must list a length of at least 0 for each of the {vocab_size} token ids.")
        self._given = given
        self._vocab_size = vocab_size

    @functools.cached_property
    def lengths(self) -> float | Sequence[int] | None:
        return read_token_bytes(self._given, self._vocab_size) if isinstance(self._given, str) else self._given
