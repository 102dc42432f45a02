"""An encoder with one linear layer on it, for a task with labels."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import MeanSquaredError, Metric
from torchmetrics.classification import MulticlassF1Score

from lightning_wse._checks import check_choice, check_positive, check_rates, check_sizes
from lightning_wse.models._checks import check_indices
from lightning_wse.models._dtypes import widened
from lightning_wse.models._encoders._config import EncoderConfig
from lightning_wse.models._encoders._encoder import Batch, Encoder, RateGroups, shaped, states_at
from lightning_wse.models._encoders._labels import MacroF1, entity_labels, weighted_labels
from lightning_wse.models._head_loss import Finish
from lightning_wse.models._initializers import parse_initializer
from lightning_wse.models._loss import NO_LABEL, NUM_TOKENS, cross_entropy, ratio
from lightning_wse.models._metrics import AccuracyMetric
from lightning_wse.models._weights import linear
from lightning_wse.models._zoo_model import ZooModel, entries

_PROBLEMS = ("single_label_classification", "multi_label_classification", "regression")
_INPUTS = ("input_ids", "attention_mask", "labels")


@dataclass(kw_only=True)
class TaskConfig(EncoderConfig):
    """The keys of every task.

    Args:
        compute_eval_metrics: Whether evaluation also gives the task's metrics.
    """

    vocab_size: int = 30522
    max_position_embeddings: int = 1024
    compute_eval_metrics: bool = False


@dataclass(kw_only=True)
class ClassifierConfig(TaskConfig):
    """The keys of a classifier of sequences.

    Args:
        num_labels: Classes, or numbers to predict.
        problem_type: Chooses cross-entropy, binary cross-entropy for each label, or the squared error.
        task_dropout: Dropout before the classifier.
    """

    num_labels: int
    problem_type: Literal["single_label_classification", "multi_label_classification", "regression"]
    task_dropout: float
    attention_dropout_rate: float | None = 0.1


@dataclass(kw_only=True)
class TokenClassifierConfig(TaskConfig):
    """The keys of a classifier of tokens.

    Args:
        num_classes: Number of labels.
        encoder_output_dropout_rate: Dropout before the classifier.
        include_padding_in_loss: Whether the loss is also divided by the length of the rows.
        loss_weight: Factor on the loss, which is summed over each sample.
        label_vocab_file: JSON with each label's id. The F1 score is then over the labels that start with B or I.
    """

    num_classes: int
    encoder_output_dropout_rate: float
    include_padding_in_loss: bool = False
    loss_weight: float = 1.0
    label_vocab_file: str | None = None
    dropout_rate: float = 0.0
    attention_dropout_rate: float | None = 0.0


@dataclass(kw_only=True)
class SummarizationConfig(TaskConfig):
    """The keys of a classifier of sentences.

    Args:
        num_labels: Classes of a sentence.
        use_cls_bias: Whether the classifier has a bias.
        loss_weight: Factor on the loss, which is summed over each sample.
        vocab_file: For the data processor.
    """

    num_labels: int = 2
    use_cls_bias: bool = True
    loss_weight: float = 1.0
    vocab_file: str | None = None


class _Task(ZooModel):
    model: Any

    def __init__(
        self, config: TaskConfig, outputs: int, *, dropout: float = 0.0, bias: bool = True, pools: bool = False
    ) -> None:
        super().__init__(config)
        self.model = nn.ModuleDict({"bert": Encoder(config, pools=pools), "dropout": nn.Dropout(dropout)})
        fill = parse_initializer("classifier", {"name": "normal", "std": 0.02})
        self.model.classifier = linear(config.hidden_size, outputs, bias=bias, initializer=fill)
        # A pooler is new as well, after ESM-2, RoBERTa or `disable_nsp`.
        for layer in (self.model.classifier, *([self.model.bert.pooler] if pools else [])):
            vars(layer)["_stays_trainable"] = True
        self._finish = Finish(self.model.bert.resolved.logits_scale, None)

    def logits(self, batch: Batch) -> Tensor:
        """The scores, with the classes on the last axis. The batch needs no labels."""
        return self._finish(self.model.classifier(self.model.dropout(self._features(self.model.bert(batch), batch))))

    def lr_adjustment_groups(self) -> RateGroups:
        """For each group, globs on parameter names and a factor on the learning rate."""
        return self.model.bert.rate_groups()

    def _features(self, states: Tensor, batch: Batch) -> Tensor:
        return states


class SequenceClassifier(_Task):
    config: ClassifierConfig

    def __init__(self, config: ClassifierConfig) -> None:
        check_sizes(num_labels=config.num_labels)
        check_rates(task_dropout=config.task_dropout)
        check_choice("problem_type", config.problem_type, _PROBLEMS)
        if config.num_labels == 1 and config.problem_type == "single_label_classification":
            raise ValueError("With num_labels=1 the cross-entropy is always 0. Use 2, or another problem_type.")
        super().__init__(config, config.num_labels, dropout=config.task_dropout, pools=True)

    def forward(self, batch: Batch) -> Tensor:
        """The mean loss. `labels` has a class for each sample, or else `num_labels` numbers."""
        entries(batch, *_INPUTS)
        logits = widened(self.logits(batch))
        if self.config.problem_type == "single_label_classification":
            return self._single_label_loss(logits, batch)
        targets = shaped(batch, "labels", *logits.shape).to(logits.dtype)
        if self.config.problem_type == "regression":
            self._update("eval/mean_squared_error", logits, targets)
            return F.mse_loss(logits, targets)
        self._update("eval/accuracy", logits > 0, targets > 0.5, torch.ones_like(targets))
        return F.binary_cross_entropy_with_logits(logits, targets)

    def _single_label_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        labels, guesses = shaped(batch, "labels", len(logits)), logits.argmax(-1)
        check_indices("labels", labels, "num_labels", self.config.num_labels)
        self._update("eval/accuracy", guesses, labels, torch.ones_like(labels))
        self._update("eval/f1_score", guesses, labels)
        for part in (each for each in ("matched", "mismatched") if f"is_{each}" in batch):
            self._update(f"eval/accuracy_{part}", guesses, labels, shaped(batch, f"is_{part}", len(logits)))
        return F.cross_entropy(logits, labels.long())

    def _features(self, states: Tensor, batch: Batch) -> Tensor:
        return self.model.bert.pooler(states[:, 0])

    def _new_metrics(self) -> dict[str, Metric]:
        config = self.config
        if not config.compute_eval_metrics:
            return {}
        if config.problem_type == "regression":
            return {"eval/mean_squared_error": MeanSquaredError()}
        metrics: dict[str, Metric] = {"eval/accuracy": AccuracyMetric()}
        if config.problem_type == "single_label_classification":
            metrics |= {f"eval/accuracy_{part}": AccuracyMetric() for part in ("matched", "mismatched")}
            if config.num_labels == 2:
                metrics["eval/f1_score"] = MulticlassF1Score(2, average="micro", validate_args=False)
        return metrics


class BertForSequenceClassification(SequenceClassifier):
    """Classifies or scores a sequence by its pooled first token. A call returns a batch's loss."""

    def __init__(self, **keys: Any) -> None:
        super().__init__(ClassifierConfig(**keys))


class BertForTokenClassification(_Task):
    """Gives each token a label. A call returns a batch's loss."""

    config: TokenClassifierConfig

    def __init__(self, **keys: Any) -> None:
        config = TokenClassifierConfig(**keys)
        check_sizes(num_classes=config.num_classes)
        check_rates(encoder_output_dropout_rate=config.encoder_output_dropout_rate)
        check_positive(loss_weight=config.loss_weight)
        super().__init__(config, config.num_classes, dropout=config.encoder_output_dropout_rate)

    def forward(self, batch: Batch) -> Tensor:
        """`loss_mask` weights the `labels`. Without it, `attention_mask` does."""
        config, (ids, _, _) = self.config, entries(batch, *_INPUTS)
        if not ids.is_meta:
            self.eval_metrics()  # In training too, so that a wrong `label_vocab_file` fails on the first step.
        logits, mask_name = self.logits(batch), "loss_mask" if "loss_mask" in batch else "attention_mask"
        labels, weights = weighted_labels(batch, mask_name, ids.shape, "num_classes", config.num_classes)
        unscored = (weights == 0) | (batch["attention_mask"] == 0)
        self._update("eval/f1_score", logits.argmax(-1), labels.long().masked_fill(unscored, NO_LABEL))
        divisor = labels.numel() if config.include_padding_in_loss else len(labels)
        return (cross_entropy(logits, labels) * weights).sum() * (config.loss_weight / divisor)

    def _new_metrics(self) -> dict[str, Metric]:
        if not self.config.compute_eval_metrics:
            return {}
        file, classes = self.config.label_vocab_file, self.config.num_classes
        return {"eval/f1_score": MacroF1(classes, entity_labels(file, classes) if file else range(classes))}


class BertForSummarization(_Task):
    """Picks the sentences of a summary, each by its first token. A call returns a batch's loss."""

    config: SummarizationConfig

    def __init__(self, **keys: Any) -> None:
        config = SummarizationConfig(**keys)
        check_sizes(num_labels=config.num_labels)
        check_positive(loss_weight=config.loss_weight)
        if config.compute_eval_metrics:
            raise ValueError("Summarization has no metric but its loss. Set compute_eval_metrics to false.")
        super().__init__(config, config.num_labels, bias=config.use_cls_bias)

    def forward(self, batch: Batch) -> Tensor:
        """`labels` and `cls_weights` are those of the sentences that start at `cls_indices`."""
        entries(batch, *_INPUTS, "cls_indices", "cls_weights")
        logits = self.logits(batch)
        labels, weights = weighted_labels(batch, "cls_weights", logits.shape[:2], "num_labels", self.config.num_labels)
        return (cross_entropy(logits, labels) * weights).sum() * (self.config.loss_weight / len(labels))

    def _features(self, states: Tensor, batch: Batch) -> Tensor:
        return states_at(states, batch, "cls_indices")


class BertForQuestionAnswering(_Task):
    """Scores each token as the start and as the end of an answer. A call returns a batch's loss."""

    def __init__(self, **keys: Any) -> None:
        super().__init__(TaskConfig(**keys), 2)

    def forward(self, batch: Batch, *, num_tokens: Tensor | None = None) -> Tensor:
        """The mean of the starts' and the ends' cross-entropy.

        Args:
            batch: Its `labels`, `[batch, 2]`, are the first and last token of each answer. As in transformers, one
                past the end of the row is left out, and a negative one points to the first token.
            num_tokens: Replaces the numbers of starts and of ends that are scored, as the divisors.
        """
        labels, scored = self._answers(batch)
        logits = self.logits(batch).mT
        self._update("eval/exact_match", (logits.argmax(-1) == labels).all(1), True, scored.all(1))
        counts = batch.get(NUM_TOKENS, self._count_of(batch) if num_tokens is None else num_tokens)
        return ratio((cross_entropy(logits, labels) * scored).sum(0), counts).mean()

    def _answers(self, batch: Batch) -> tuple[Tensor, Tensor]:
        ids, _, _ = entries(batch, *_INPUTS)
        labels = shaped(batch, "labels", len(ids), 2)
        return labels.clamp(0, ids.shape[-1] - 1), labels < ids.shape[-1]

    def _count_of(self, batch: Any) -> Tensor:
        # The leading axis keeps the two counts from being taken for samples.
        return self._answers(batch)[1].sum(0, keepdim=True)

    def _new_metrics(self) -> dict[str, Metric]:
        return {"eval/exact_match": AccuracyMetric()} if self.config.compute_eval_metrics else {}
