"""ESM-2, an encoder of proteins."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from lightning_wse.models._encoders._bert import BertConfig, Pretraining
from lightning_wse.models._encoders._encoder import Batch
from lightning_wse.models._encoders._heads import ClassifierConfig, SequenceClassifier


@dataclass(kw_only=True)
class _EsmKeys:
    """What ESM-2 changes in BERT's body.

    Args:
        token_dropout: Whether masked tokens get no embedding, and the others are scaled to make up for them.
        mask_token_id: The id of a masked token, for `token_dropout`.
    """

    norm_first: bool = True
    token_dropout: bool = False
    mask_token_id: int | None = None

    @property
    def dropped_token(self) -> int | None:
        if self.token_dropout and self.mask_token_id is None:
            raise ValueError("token_dropout needs mask_token_id, which is 32 in ESM-2's vocabulary.")
        return self.mask_token_id if self.token_dropout else None


@dataclass(kw_only=True)
class Esm2Config(_EsmKeys, BertConfig):
    """The keys of pretraining."""


@dataclass(kw_only=True)
class Esm2ClassifierConfig(_EsmKeys, ClassifierConfig):
    """The keys of a classifier of proteins, with the defaults of its head in transformers.

    Args:
        problem_type: Chooses the loss. By default the squared error for one label, and cross-entropy for more.
        task_dropout: Dropout before each of the head's two layers. None follows `dropout_rate`.
    """

    num_labels: int = 2
    problem_type: Literal["single_label_classification", "multi_label_classification", "regression"] | None = None  # type: ignore[assignment]
    task_dropout: float | None = None  # type: ignore[assignment]
    num_segments: int | None = 0
    pooler_nonlinearity: str | None = "tanh"
    attention_dropout_rate: float | None = None
    embedding_dropout_rate: float | None = 0.0

    def __post_init__(self) -> None:
        if self.problem_type is None:
            self.problem_type = "regression" if self.num_labels == 1 else "single_label_classification"
        if self.task_dropout is None:
            self.task_dropout = self.dropout_rate


class Esm2ForPretraining(Pretraining):
    """BERT with a norm before each branch, and with token dropout. A call returns a batch's loss."""

    def __init__(self, **keys: Any) -> None:
        super().__init__(Esm2Config(**keys))


class Esm2ForSequenceClassification(SequenceClassifier):
    """Classifies or scores a protein by its first token. A call returns a batch's loss."""

    def __init__(self, **keys: Any) -> None:
        super().__init__(Esm2ClassifierConfig(**keys))

    def _features(self, states: Tensor, batch: Batch) -> Tensor:
        return self.model.bert.pooler(self.model.dropout(states[:, 0]))
