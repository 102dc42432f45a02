"""The model that the names `t5` and `transformer` select."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_wse.models._checks import check_indices
from lightning_wse.models._head_loss import Finish, head_loss
from lightning_wse.models._loss import NO_LABEL, NUM_TOKENS, ratio, smoothed_cross_entropy
from lightning_wse.models._metrics import AccuracyMetric, PerplexityMetric
from lightning_wse.models._seq2seq._config import T5Config
from lightning_wse.models._seq2seq._network import EncoderDecoder
from lightning_wse.models._seq2seq._parametrization import lr_adjustment_groups
from lightning_wse.models._zoo_model import ZooModel, entries

_ENTRIES = ("input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask", "labels")


class T5ForConditionalGeneration(ZooModel):
    """An encoder and a decoder, as in T5 or the original Transformer. Called with a batch, it returns the loss."""

    config: T5Config

    def __init__(self, **keys: Any) -> None:
        super().__init__(T5Config(**keys))
        for key, where in self.config.without_effect().items():
            warnings.warn(f"{key} has no effect {where}.", stacklevel=2)
        self.model = EncoderDecoder(self.config)

    def forward(self, batch: Mapping[str, Tensor], *, num_tokens: Tensor | None = None) -> Tensor:
        """The loss of a batch. In eval mode the batch also counts towards `eval_metrics`.

        Args:
            batch: `input_ids` and `attention_mask`, whose zeros hide padding; `decoder_input_ids`, `labels` (already
                shifted) and `decoder_attention_mask`, which weights the loss; and perhaps `loss_weight`.
            num_tokens: Replaces the sum of the decoder's mask as the divisor, under `mlm_loss_scaling="num_masked"`.
        """
        config = self.config
        input_ids, padding, decoder_input_ids, mask, labels = entries(batch, *_ENTRIES)
        if input_ids.shape != padding.shape or not decoder_input_ids.shape == mask.shape == labels.shape:
            shapes = {name: list(batch[name].shape) for name in _ENTRIES}
            raise ValueError(f"The first two of these tensors must share a shape, as must the last three: {shapes}.")
        labels = labels.masked_fill((labels == NO_LABEL) & (mask == 0), 0)
        check_indices("labels", labels, "tgt_vocab_size plus extra_ids", config.decoder.vocab_size)
        x = self._states(input_ids, decoder_input_ids, padding)
        weighted = self._token_losses(x, labels, mask) * mask

        weight = batch.get("loss_weight")
        if weight is not None and config.mlm_loss_scaling == "precomputed_num_masked":
            return (weighted.sum(dim=1) * weight.flatten()).mean()
        if weight is not None:
            warnings.warn("A batch's loss_weight needs mlm_loss_scaling=precomputed_num_masked.", stacklevel=2)
        if config.mlm_loss_scaling == "num_masked":
            count = batch.get(NUM_TOKENS, num_tokens)
            return ratio(weighted.sum(), torch.as_tensor(mask.sum() if count is None else count).to(weighted))
        return weighted.sum() * (config.lm_loss_weight / len(labels))

    def logits(self, input_ids: Tensor, decoder_input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Scores for the token after each of `decoder_input_ids`: `[batch, target length, vocabulary]`."""
        return self.model.lm_head(self._states(input_ids, decoder_input_ids, attention_mask))

    def lr_adjustment_groups(self) -> dict[str, tuple[list[str], float]]:
        """For each of muP's groups, globs on parameter names and a factor on the learning rate."""
        return lr_adjustment_groups(self.config)

    def _states(self, input_ids: Tensor, decoder_input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        if input_ids.shape[:1] != decoder_input_ids.shape[:1]:
            raise ValueError(
                f"input_ids has the shape {list(input_ids.shape)} and decoder_input_ids "
                f"{list(decoder_input_ids.shape)}. Each needs a row for each sample."
            )
        return self.model(input_ids, decoder_input_ids, attention_mask)

    def _token_losses(self, x: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
        head, share = self.model.lm_head, self.config.label_smoothing
        if share and self.training:
            return smoothed_cross_entropy(head(x), labels, share)
        predicts = self.config.compute_eval_metrics and not self.training
        size = self.config.decoder.vocab_size
        losses, predictions, _ = head_loss(head, Finish(1.0, None), x, labels, size, predicts, False)
        if predictions is not None:
            self._update("eval/accuracy_lm", predictions, labels, mask)
            self._update("eval/perplexity_lm", losses * mask, mask)
        return losses

    def _new_metrics(self) -> dict[str, Metric]:
        if not self.config.compute_eval_metrics:
            return {}
        return {"eval/accuracy_lm": AccuracyMetric(), "eval/perplexity_lm": PerplexityMetric()}

    def _count_of(self, batch: Any) -> Tensor | None:
        is_by_token = self.config.mlm_loss_scaling == "num_masked"
        return entries(batch, *_ENTRIES)[3].sum() if is_by_token else None
