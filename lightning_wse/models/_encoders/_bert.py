"""Pretraining of BERT and RoBERTa: masked tokens, and whether the second sentence follows the first."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_wse._checks import check_choice, check_positive, check_rates
from lightning_wse.models._checks import check_indices
from lightning_wse.models._encoders._config import EncoderConfig
from lightning_wse.models._encoders._encoder import Batch, Encoder, RateGroups, named, shaped, states_at
from lightning_wse.models._encoders._labels import weighted_labels
from lightning_wse.models._feed_forward import NONLINEARITIES
from lightning_wse.models._head_loss import Finish, head_loss
from lightning_wse.models._loss import cross_entropy, smoothed_cross_entropy
from lightning_wse.models._metrics import AccuracyMetric, PerplexityMetric
from lightning_wse.models._weights import linear, tied_linear
from lightning_wse.models._zoo_model import ZooModel, entries


@dataclass(kw_only=True)
class BertConfig(EncoderConfig):
    """The keys of pretraining.

    Args:
        disable_nsp: Leaves out the next-sentence head, the pooler and, without `num_segments`, the segment table.
        mlm_loss_weight: Factor on the masked tokens' loss, which is summed over each sample.
        mlm_nonlinearity: The activation in the head for masked tokens. By default the encoder's.
        share_embedding_weights: Whether that head uses the token table as its weight.
        label_smoothing: In training, the share of each masked token's label that is spread over the vocabulary.
        compute_eval_metrics: Whether evaluation also gives accuracies and perplexity.
    """

    disable_nsp: bool = False
    mlm_loss_weight: float = 1.0
    mlm_nonlinearity: str | None = None
    share_embedding_weights: bool = True
    label_smoothing: float = 0.0
    compute_eval_metrics: bool = True

    @property
    def segments(self) -> int:
        return 0 if self.disable_nsp and self.num_segments is None else super().segments

    @property
    def mlm_activation(self) -> str:
        return self.mlm_nonlinearity or self.encoder_nonlinearity


class Pretraining(ZooModel):
    config: BertConfig
    model: Any

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        check_choice("mlm_nonlinearity", config.mlm_nonlinearity, [*NONLINEARITIES, None])
        check_positive(mlm_loss_weight=config.mlm_loss_weight)
        check_rates(label_smoothing=config.label_smoothing)
        encoder = Encoder(config, pools=not config.disable_nsp)
        self.model = nn.ModuleDict({"bert_encoder": encoder})
        if not config.disable_nsp:
            self.model.bert_cls_head = named(classifier=encoder.dense(2))
        width = config.hidden_size
        transform = named(
            ffn=encoder.dense(width, config.mlm_activation), ln=nn.LayerNorm(width, config.layer_norm_epsilon)
        )
        output = (
            tied_linear(encoder.embedding_layer.word_embeddings, bias=True)
            if config.share_embedding_weights
            else linear(width, config.vocab_size, bias=True, initializer=encoder.fill)
        )
        classifier = named(ffn=nn.Sequential(named(linear_layer=output)))
        self.model.bert_mlm_head = named(mlm_transform=transform, classifier=classifier)
        self._finish = Finish(encoder.resolved.logits_scale, None)

    def forward(self, batch: Batch) -> Tensor:
        """The loss of a batch.

        Args:
            batch: `input_ids`, `attention_mask` (0 on padding) and `labels`, which are those of the tokens at
                `masked_lm_positions`, or else of all. `masked_lm_mask` weights them, and `mlm_loss_scale` replaces
                `mlm_loss_weight`. Without `disable_nsp`, also `token_type_ids` and `next_sentence_label`.
        """
        entries(batch, "input_ids", "attention_mask", "labels")
        if not self.config.disable_nsp and "next_sentence_label" not in batch:
            raise ValueError("The batch has no next_sentence_label. Use data with sentence pairs, or set disable_nsp.")
        states = self.model.bert_encoder(batch)
        loss = self._masked_loss(states, batch)
        return loss if self.config.disable_nsp else loss + self._next_sentence_loss(states, batch)

    def logits(self, batch: Batch) -> Tensor:
        """Scores, `[batch, sequence, vocab_size]`, for the token at every position. The batch needs no labels."""
        return self._finish(self.model.bert_mlm_head(self.model.bert_encoder(batch)))

    def lr_adjustment_groups(self) -> RateGroups:
        """For each group, globs on parameter names and a factor on the learning rate."""
        return self.model.bert_encoder.rate_groups()

    def _masked_loss(self, states: Tensor, batch: Batch) -> Tensor:
        config, head = self.config, self.model.bert_mlm_head
        if "masked_lm_positions" in batch:
            states = states_at(states, batch, "masked_lm_positions")
        labels, weights = weighted_labels(batch, "masked_lm_mask", states.shape[:2], "vocab_size", config.vocab_size)
        if self.training and config.label_smoothing:
            losses = smoothed_cross_entropy(self._finish(head(states)), labels, config.label_smoothing) * weights
        else:
            output, x = head.classifier.ffn[0].linear_layer, head.mlm_transform(states)
            losses, guesses, _ = head_loss(output, self._finish, x, labels, config.vocab_size, not self.training, False)
            losses = losses * weights
            self._update("eval/mlm_perplexity", losses, weights)
            if guesses is not None:
                self._update("eval/accuracy_masked_lm", guesses, labels, weights)
        scale = batch["mlm_loss_scale"].flatten() if "mlm_loss_scale" in batch else config.mlm_loss_weight
        return (losses.sum(1) * scale).mean()

    def _next_sentence_loss(self, states: Tensor, batch: Batch) -> Tensor:
        labels = shaped(batch, "next_sentence_label", len(states), 1)
        check_indices("next_sentence_label", labels, "number of classes", 2)
        logits = self._finish(self.model.bert_cls_head(self.model.bert_encoder.pooler(states[:, :1])))
        self._update("eval/accuracy_cls", logits.argmax(-1), labels, labels >= 0)
        return cross_entropy(logits, labels).mean()

    def _new_metrics(self) -> dict[str, Metric]:
        if not self.config.compute_eval_metrics:
            return {}
        masked: dict[str, Metric] = {
            "eval/accuracy_masked_lm": AccuracyMetric(),
            "eval/mlm_perplexity": PerplexityMetric(),
        }
        return masked if self.config.disable_nsp else masked | {"eval/accuracy_cls": AccuracyMetric()}


class BertForPretraining(Pretraining):
    """BERT; or RoBERTa, with `disable_nsp` and `mask_padding_in_positional_embed`. A call returns a batch's loss."""

    def __init__(self, **keys: Any) -> None:
        super().__init__(BertConfig(**keys))
