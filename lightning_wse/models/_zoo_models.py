"""The modules that a Model Zoo file's `model.name` selects."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_wse.models._config import MptConfig
from lightning_wse.models._decoder import Decoder, ParallelDecoder, SequentialDecoder
from lightning_wse.models._metrics import EvalMetrics
from lightning_wse.models._parametrization import lr_adjustment_groups
from lightning_wse.models._transformers_decoder import TransformersDecoder

_GENERATION_KEYS = ("start_token", "stop_sequences", "max_tokens", "temperature", "top_k", "top_p", "loop_dim")


class DecoderModel(nn.Module):
    def __init__(self, decoder: Decoder | TransformersDecoder) -> None:
        super().__init__()
        self.model = decoder
        self.vocab_size = decoder.config.vocab_size
        for name in _GENERATION_KEYS:
            setattr(self, name, getattr(decoder.config, name))

    def forward(self, batch: Mapping[str, Tensor], *, num_tokens: Tensor | None = None) -> Tensor:
        """The loss of a batch. In eval mode the batch also counts towards `eval_metrics`.

        Args:
            batch: As the decoder takes it.
            num_tokens: Replaces the sum of the mask as the divisor, under `loss_scaling="num_tokens"`.
        """
        metrics = self._metrics  # In training too, so that a wrong `token_bytes` file fails on the first step.
        return self.model(batch, num_tokens=num_tokens, metrics=None if self.training else metrics)

    def lr_adjustment_groups(self) -> dict[str, tuple[list[str], float]]:
        """For each group, globs on parameter names and a factor on the learning rate."""
        return lr_adjustment_groups(self.model.config)

    def eval_metrics(self) -> dict[str, Metric]:
        """The same objects on each call. The caller computes and resets them."""
        return {} if self._metrics is None else self._metrics.named("eval/", perplexity="lm_perplexity")

    @functools.cached_property
    def _metrics(self) -> EvalMetrics | None:
        return self.model.new_metrics()


class Gpt2Model(DecoderModel):
    """Holds a `SequentialDecoder` as `model`, and takes its arguments. Called with a batch, it returns the loss."""

    def __init__(self, **keys: Any) -> None:
        super().__init__(SequentialDecoder(**keys))


class GptjModel(DecoderModel):
    """Holds a `ParallelDecoder` as `model`, and takes its arguments. Called with a batch, it returns the loss."""

    def __init__(self, **keys: Any) -> None:
        super().__init__(ParallelDecoder(**keys))


class MptModel(Gpt2Model):
    """A `Gpt2Model` with the defaults of transformers' MPT: ALiBi, no biases and no dropout."""

    def __init__(self, **keys: Any) -> None:
        DecoderModel.__init__(self, Decoder(MptConfig(**keys)))
