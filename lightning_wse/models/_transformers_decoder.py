"""Any of transformers' causal language models, behind the interface of our decoder."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_wse.models._checks import check_indices
from lightning_wse.models._config import DecoderConfig
from lightning_wse.models._loss import NUM_TOKENS, check_batch, cross_entropy, log_partition, ratio
from lightning_wse.models._metrics import EvalMetrics
from lightning_wse.models._origin import Origin


class TransformersDecoder(nn.Module):
    """Keeps the model as `lm`, and shows it only tokens: it would shift our labels, and hide what our mask weights."""

    # The callback ZLoss sets it.
    _z_loss_weight = 0.0

    def __init__(self, lm: Any, origin: Origin) -> None:
        super().__init__()
        self.lm = lm
        self._origin: Origin | None = origin
        # For the modules around a decoder, which look up the vocabulary and the settings of the loss.
        self.config = DecoderConfig(vocab_size=lm.config.get_text_config().vocab_size)

    def forward(
        self,
        batch: Mapping[str, Tensor],
        *,
        output_token_losses: bool = False,
        num_tokens: Tensor | None = None,
        metrics: EvalMetrics | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        check_batch(batch, self.config.vocab_size)
        logits, balancing = self._run(batch["input_ids"], batch.get("attention_span"), batch.get("position_ids"))
        losses = cross_entropy(logits, batch["labels"]) * batch["attention_mask"]
        num_tokens = batch.get(NUM_TOKENS, num_tokens)
        count = batch["attention_mask"].sum() if num_tokens is None else torch.as_tensor(num_tokens)
        total = losses.sum()
        if self.training and self._z_loss_weight:
            total = total + self._z_loss_weight * (log_partition(logits).square() * batch["attention_mask"]).sum()
        loss = ratio(total, count.to(losses))
        if self.training and balancing:
            loss = loss + self.lm.config.get_text_config().router_aux_loss_coef * torch.stack(balancing).mean()
        if metrics is not None:
            metrics.update(logits.detach().argmax(dim=-1), losses.detach(), batch["labels"], batch["attention_mask"])
        return (loss, losses) if output_token_losses else loss

    def logits(
        self, input_ids: Tensor, *, attention_span: Tensor | None = None, position_ids: Tensor | None = None
    ) -> Tensor:
        return self._run(input_ids, attention_span, position_ids)[0]

    def new_metrics(self) -> EvalMetrics:
        return EvalMetrics(None)

    def _run(self, input_ids: Tensor, span: Tensor | None, positions: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """The logits, and the routers' balancing losses if the config asks for them."""
        check_indices("input_ids", input_ids, "vocab_size", self.config.vocab_size)
        if span is None and positions is not None:
            raise ValueError("A batch with position_ids needs attention_span too, which says where its documents end.")
        if span is None:
            outputs = [self._pass(input_ids.long())]
            logits = outputs[0].logits
        else:
            # Each document gets a row of its own, since not every model can keep those of one row apart.
            tokens, passes = input_ids.long().flatten(), list(_unpacked(span))
            outputs = [self._pass(tokens[places * real]) for places, real in passes]
            parts = [output.logits[real] for output, (_, real) in zip(outputs, passes, strict=True)]
            order = torch.cat([places[real] for places, real in passes]).argsort()
            logits = torch.cat(parts)[order].unflatten(0, input_ids.shape)
        return logits, [each.aux_loss for each in outputs if isinstance(getattr(each, "aux_loss", None), Tensor)]

    def _pass(self, tokens: Tensor) -> Any:
        # Only a model with a table of positions minds a longer row, and no key says which those are.
        limit = getattr(self.lm.config.get_text_config(), "max_position_embeddings", None)
        try:
            return self.lm(input_ids=tokens, use_cache=False)
        except IndexError:
            if limit is None or tokens.shape[1] <= limit:
                raise
        # On its own, so that it counts as bad input.
        raise ValueError(f"A sequence has {tokens.shape[1]} tokens, and the model {limit} positions. Shorten the rows.")


def _unpacked(span: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of one document a row, none larger than the packed one: indices of tokens, and which are not padding."""
    is_last = F.pad(span[:, :-1] == 0, (0, 1), value=True)
    ends = is_last.flatten().nonzero().flatten() + 1
    lengths, order = ends.diff(prepend=ends.new_zeros(1)).sort(descending=True, stable=True)
    starts, done = ends[order] - lengths, 0
    while done < len(lengths):
        steps = torch.arange(int(lengths[done]), device=span.device)
        rows = slice(done, done := done + span.numel() // len(steps))
        yield starts[rows, None] + steps, steps < lengths[rows, None]
