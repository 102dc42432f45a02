"""Dense passage retrieval: a question's embedding should lie nearest to that of its own context."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_wse._checks import check_choice, check_positive
from lightning_wse.models._checks import check_indices, check_options
from lightning_wse.models._dtypes import widened
from lightning_wse.models._encoders._config import EncoderConfig
from lightning_wse.models._encoders._encoder import Batch, Encoder, RateGroups, shaped
from lightning_wse.models._metrics import AccuracyMetric
from lightning_wse.models._zoo_model import ZooModel, entries

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(kw_only=True)
class DPRConfig:
    """The keys of a retriever.

    Args:
        q_encoder: The keys of the encoder of questions.
        ctx_encoder: Those of the encoder of contexts.
        encoder: Those of both, instead.
        use_biencoder: Whether questions and contexts each have an encoder of their own.
        pooler_type: A text's embedding is its first token's state, the mean over its tokens, or the pooler's output.
        softmax_temperature: Divides the dot products.
        mutual_information: Whether each context must also find its question.
        compute_eval_metrics: Whether evaluation also gives the share of questions that find their context.
    """

    q_encoder: EncoderConfig | None = None
    ctx_encoder: EncoderConfig | None = None
    encoder: EncoderConfig | None = None
    use_biencoder: bool = True
    pooler_type: Literal["cls", "mean", "ffn_pooler"] = "cls"
    softmax_temperature: float = 1.0
    mutual_information: bool = False
    compute_eval_metrics: bool = False

    def __post_init__(self) -> None:
        for name in ("q_encoder", "ctx_encoder", "encoder"):
            if isinstance(keys := getattr(self, name), Mapping):
                check_options(name, keys, EncoderConfig)
                setattr(self, name, EncoderConfig(**keys))

    def towers(self) -> tuple[EncoderConfig, EncoderConfig]:
        """The checked keys for questions and for contexts."""
        questions, contexts = self.q_encoder or self.encoder, self.ctx_encoder or self.encoder
        if questions is None or contexts is None or (self.encoder and (self.q_encoder or self.ctx_encoder)):
            raise ValueError("Give both q_encoder and ctx_encoder, or else encoder alone.")
        if not self.use_biencoder and questions != contexts:
            raise ValueError("With use_biencoder false there is one encoder, but q_encoder and ctx_encoder differ.")
        first, second = questions.resolved(), contexts.resolved()
        if first.hidden_size != second.hidden_size:
            raise ValueError(f"Both encoders need one hidden_size, not {first.hidden_size} and {second.hidden_size}.")
        if (first.hidden_growth, first.filter_growth) != (second.hidden_growth, second.filter_growth):
            raise ValueError("Under muP both encoders must have grown alike. Change their mup_base sizes.")
        if any(
            each.output_logits_alpha not in (None, 1) or not each.scale_output_logits_by_d for each in (first, second)
        ):
            raise ValueError(
                "A retriever has no output_logits_alpha or scale_output_logits_by_d. Use softmax_temperature."
            )
        return questions, contexts


class DPRModel(ZooModel):
    """Scores each question against every context of the batch, on all ranks. A call returns a batch's loss."""

    config: DPRConfig
    model: Any
    _bears_splitting = False

    def __init__(self, **keys: Any) -> None:
        super().__init__(config := DPRConfig(**keys))
        check_choice("pooler_type", config.pooler_type, ("cls", "mean", "ffn_pooler"))
        check_positive(softmax_temperature=config.softmax_temperature)
        (questions, contexts), pools = config.towers(), config.pooler_type == "ffn_pooler"
        first = Encoder(questions, pools=pools)
        second = Encoder(contexts, pools=pools) if config.use_biencoder else first
        self.model = nn.ModuleDict({"question_encoder": first, "ctx_encoder": second})

    def forward(self, batch: Batch) -> Tensor:
        """The mean loss over the questions.

        Args:
            batch: `input_ids`, `attention_mask` and `token_type_ids`, after `questions_` as `[batch, sequence]` and
                after `ctx_` as `[batch, contexts, sequence]`. `labels` counts through all of these contexts.
        """
        asked, offered, _ = entries(batch, "questions_input_ids", "ctx_input_ids", "labels")
        if offered.ndim != 3 or len(offered) != len(asked):
            raise ValueError(
                f"ctx_input_ids must have the shape [{len(asked)}, contexts, sequence], not {list(offered.shape)}."
            )
        labels = shaped(batch, "labels", len(asked))
        check_indices("labels", labels, "number of contexts", offered.shape[:2].numel())
        questions = self.embed_questions({k: batch[f"questions_{k}"] for k in _INPUTS if f"questions_{k}" in batch})
        contexts = self.embed_contexts({k: batch[f"ctx_{k}"].flatten(0, 1) for k in _INPUTS if f"ctx_{k}" in batch})
        questions, contexts, labels, own = _of_all_ranks(widened(questions), widened(contexts), labels.long())
        # Dot products of unnormalised embeddings are large, and 16 bits would blur their differences.
        with torch.autocast("cpu" if questions.is_meta else questions.device.type, enabled=False):
            scores = questions @ contexts.T / self.config.softmax_temperature
        self._update("eval/accuracy", scores[own].argmax(1), labels[own], labels[own] >= 0)
        loss = F.cross_entropy(scores, labels)
        if not self.config.mutual_information:
            return loss
        reverse = F.cross_entropy(scores.T[labels], torch.arange(len(labels), device=labels.device))
        return loss.lerp(reverse, 1 / (1 + offered.shape[1]))

    def embed_questions(self, batch: Batch) -> Tensor:
        """`[batch, hidden_size]`, for `input_ids` with their `attention_mask` and `token_type_ids`."""
        return self._embed(self.model.question_encoder, batch)

    def embed_contexts(self, batch: Batch) -> Tensor:
        """As `embed_questions`, with one context in each row."""
        return self._embed(self.model.ctx_encoder, batch)

    def lr_adjustment_groups(self) -> RateGroups:
        """For each group, globs on parameter names and a factor on the learning rate."""
        return self.model.question_encoder.rate_groups()

    def _embed(self, encoder: Encoder, batch: Batch) -> Tensor:
        states = encoder(batch)
        if self.config.pooler_type != "mean":
            return states[:, 0] if self.config.pooler_type == "cls" else encoder.pooler(states[:, 0])
        if "attention_mask" not in batch:
            return states.mean(1)
        attends = (batch["attention_mask"] != 0)[..., None]
        return (states * attends).sum(1) / attends.sum(1).clamp(min=1)

    def _new_metrics(self) -> dict[str, Metric]:
        return {"eval/accuracy": AccuracyMetric()} if self.config.compute_eval_metrics else {}


def _of_all_ranks(questions: Tensor, contexts: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor, slice]:
    """The whole batch, and this rank's questions in it. Backward then needs nothing from the other ranks."""
    if questions.is_meta or not dist.is_initialized() or dist.get_world_size() == 1:
        return questions, contexts, labels, slice(None)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def joined(own: Tensor) -> tuple[Tensor, int]:
        parts = gather_all_tensors(own.detach())
        # The same values. Each rank has the gradient of its own rows only, and the ranks' gradients are averaged.
        parts[rank] = own.detach() + (own - own.detach()) * ranks
        return torch.cat(parts), sum(map(len, parts[:rank]))

    (every_question, first), (every_context, offset) = joined(questions), joined(contexts)
    return every_question, every_context, joined(labels + offset)[0], slice(first, first + len(questions))
