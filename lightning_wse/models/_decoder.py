"""The decoder of every family, from GPT-2 to Mixtral."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_wse.models._blockwise import LONGEST_WHOLE, BlockMask
from lightning_wse.models._config import DecoderConfig, ParallelConfig
from lightning_wse.models._decoder_layers import decoder_block, position_helper
from lightning_wse.models._dtypes import compute_type
from lightning_wse.models._embedding import EmbeddingLayer, check_length
from lightning_wse.models._head_loss import Finish, head_loss
from lightning_wse.models._loss import NUM_TOKENS, check_batch, ratio
from lightning_wse.models._masks import mask_between
from lightning_wse.models._metrics import EvalMetrics, TokenBytes
from lightning_wse.models._norms import get_norm
from lightning_wse.models._origin import Origin
from lightning_wse.models._parametrization import decoder_initializers
from lightning_wse.models._parts import LONG, is_observed
from lightning_wse.models._resolution import resolve
from lightning_wse.models._rotary import RotaryPositionEmbeddingHelper
from lightning_wse.models._routing import Routing
from lightning_wse.models._transformer import TransformerDecoder
from lightning_wse.models._weights import linear, tied_linear
from lightning_wse.streaming._advice import advice
from lightning_wse.streaming._torch import guarding_hooks


class Decoder(nn.Module):
    """A causal transformer that takes a batch and returns its loss. `config` holds its arguments."""

    # Of pretrained weights. Checkpoints keep it, for the way back to Hugging Face.
    _origin: Origin | None = None
    # The callback ZLoss sets it.
    _z_loss_weight = 0.0

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        # Every argument is checked before the first large weight is made, which can take minutes.
        self.config = config = resolve(config)
        self._token_bytes = TokenBytes(config.token_bytes, config.vocab_size)
        fills = decoder_initializers(config)
        norm = partial(get_norm(config.norm_type), config.hidden_size, eps=config.layer_norm_epsilon)
        positions = config.position_embedding_type

        # Model Zoo's order of registration, by which its checkpoints number optimizer state.
        self.embedding_layer = EmbeddingLayer(
            config.vocab_size,
            config.hidden_size,
            max_position_embeddings=config.max_position_embeddings,
            position_embedding_type=positions if positions in ("learned", "fixed") else None,
            position_embed_helper=position_helper(config, fills.tables),
            initializer=fills.tables,
        )
        self.embedding_ln_f = norm() if config.embedding_layer_norm else nn.Identity()
        self.drop_embd = nn.Dropout(config.embedding_dropout_rate or 0.0)
        self.ln_f = norm()
        self.transformer_decoder = TransformerDecoder(
            partial(decoder_block, config, fills), config.num_hidden_layers, self.ln_f
        )
        self.lm_head = (
            tied_linear(self.embedding_layer.word_embeddings, bias=config.use_bias_in_output)
            if config.share_embedding_weights
            else linear(config.hidden_size, config.vocab_size, bias=config.use_bias_in_output, initializer=fills.head)
        )
        if config.compile_blocks:
            for block in self.transformer_decoder.layers:
                block.compile()

    def forward(
        self,
        batch: Mapping[str, Tensor],
        *,
        output_token_losses: bool = False,
        num_tokens: Tensor | None = None,
        metrics: EvalMetrics | None = None,
        _insert: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The loss of a batch.

        Args:
            batch: `input_ids`, `labels` (already shifted) and `attention_mask`, each `[batch, sequence]`.
                The mask weights the loss, and never hides a token from attention. Packed rows also have
                `attention_span` and `position_ids`.
            output_token_losses: Also return each token's cross-entropy times its mask.
            num_tokens: Replaces the sum of the mask as the divisor, under `loss_scaling="num_tokens"`.
            metrics: From `new_metrics`, to be updated with this batch.
        """
        config = self.config
        check_batch(batch, config.vocab_size)
        input_ids, labels, mask = batch["input_ids"], batch["labels"], batch["attention_mask"]
        num_tokens = batch.get(NUM_TOKENS, num_tokens)
        routing = Routing(input_ids, mask) if config.moe else None
        x = self._states(input_ids, batch.get("attention_span"), batch.get("position_ids"), routing, _insert)
        wanted = metrics is not None, self.training and self._z_loss_weight > 0
        losses, predictions, sums = head_loss(self.lm_head, self._finish, x, labels, config.vocab_size, *wanted)
        token_losses = losses * mask
        total = token_losses.sum()
        if sums is not None:
            total = total + self._z_loss_weight * (sums.square() * mask).sum()
        if config.loss_scaling == "batch_size":
            loss = total * (config.loss_weight / len(labels))
        else:
            count = mask.sum(dtype=token_losses.dtype) if num_tokens is None else torch.as_tensor(num_tokens)
            loss = ratio(total, count.to(token_losses))
        if config.moe and routing and self.training:
            loss = loss + routing.load_balancing_loss(config.moe.load_balancing_loss_coef or 0.0)
        if metrics is not None and predictions is not None:
            metrics.update(predictions, token_losses.detach(), labels, mask)
        return (loss, token_losses) if output_token_losses else loss

    def logits(
        self, input_ids: Tensor, *, attention_span: Tensor | None = None, position_ids: Tensor | None = None
    ) -> Tensor:
        """Next-token scores, `[batch, sequence, vocab_size]`, for ids of shape `[batch, sequence]`."""
        return self._head(self._states(input_ids, attention_span, position_ids, None))

    def new_metrics(self) -> EvalMetrics | None:
        """Empty metrics for `forward` to update, or None without `compute_eval_metrics`."""
        return EvalMetrics(self._token_bytes.lengths) if self.config.compute_eval_metrics else None

    def _states(
        self,
        input_ids: Tensor,
        span: Tensor | None,
        position_ids: Tensor | None,
        routing: Routing | None,
        insert: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """``insert`` changes the embedded tokens, as a multimodal model does."""
        config = self.config
        if input_ids.ndim != 2:
            raise ValueError(f"input_ids must have the shape [batch, sequence], not {list(input_ids.shape)}.")
        x = self._embedded(input_ids, position_ids)
        # Distances within a document do not depend on where it starts, so packed rows need no other positions.
        positions = torch.arange(input_ids.shape[1], device=x.device)
        helper, rotation, bias = self.embedding_layer.position_embed_helper, None, None
        if isinstance(helper, RotaryPositionEmbeddingHelper):
            check_length(len(positions), config.max_position_embeddings)
            rotation = helper(positions)
        else:
            bias = helper
        routing = routing or (Routing(input_ids) if config.moe else None)
        with self._compiling(x):
            x = self.transformer_decoder(
                self.drop_embd(x) if insert is None else insert(self.drop_embd(x)),
                tgt_mask=self._masks(positions, span, bias, compute_type(x)),
                rotation=rotation,
                routing=routing,
                **{"recompute": True} if self._recomputes(x) else {},
            )
        if routing is not None:
            routing._is_complete = True
        return x

    def _compiling(self, x: Tensor) -> contextlib.AbstractContextManager[Any]:
        if not self.config.compile_blocks or torch.compiler.is_compiling():
            return contextlib.nullcontext()
        return torch.compiler.set_stance("force_eager") if x.is_meta else guarding_hooks()

    def _recomputes(self, x: Tensor) -> bool:
        config = self.config
        if x.is_meta or not torch.is_grad_enabled():
            return False
        if config.recompute_activations is not None or torch.compiler.is_compiling():
            return bool(config.recompute_activations)
        # Roughly what one block saves of each token.
        width = 10 * config.hidden_size + 4 * config.filter_size * (config.moe.top_k if config.moe else 1)
        nbytes = x.shape[:2].numel() * config.num_hidden_layers * width * compute_type(x).itemsize
        return advice().recomputes(nbytes, x.shape[1] > LONG) and not is_observed(self.transformer_decoder)

    def _embedded(self, input_ids: Tensor, position_ids: Tensor | None) -> Tensor:
        x = self.embedding_ln_f(self.embedding_layer(input_ids, position_ids))
        return x if self.config.embeddings_scale == 1 else x * self.config.embeddings_scale

    @property
    def _finish(self) -> Finish:
        return Finish(self.config.logits_scale, self.config.final_logit_softcapping)

    def _head(self, x: Tensor) -> Tensor:
        return self._finish(self.lm_head(x))

    def _masks(
        self, positions: Tensor, span: Tensor | None, bias: nn.Module | None, dtype: torch.dtype
    ) -> list[Tensor | BlockMask | None]:
        """Each block's mask, or None where it is plainly causal. Blocks share them."""
        config = self.config
        window, sinks = config.attention_sliding_window_length, config.attention_sink_tokens or 0
        layers = set(config.windowed_layers)
        if layers and sinks and span is not None:
            raise ValueError("attention_sink_tokens cannot be used with packed rows (attention_span).")
        in_blocks = len(positions) > LONGEST_WHOLE and not positions.is_meta
        biases = None if bias is None or in_blocks else bias(positions, positions)

        def make(window: int | None = None, sinks: int = 0) -> Tensor | BlockMask:
            if in_blocks:
                return BlockMask(positions, window, sinks, span, bias)
            return mask_between(positions, positions, window=window, sinks=sinks, span=span, bias=biases, dtype=dtype)

        windowed = None
        if layers and window is not None and window + sinks < len(positions):
            windowed = make(window, sinks)
            if len(layers) == config.num_hidden_layers:
                return [windowed] * config.num_hidden_layers
        # Softcapping has no fused kernel, nor has dropout on a CPU, so every score would be held.
        drops = self.training and config.attention_dropout_rate and positions.is_cpu
        is_plain = span is None and bias is None and not (in_blocks and (drops or config.attention_logit_softcapping))
        whole = None if is_plain else make()
        windowed = whole if windowed is None else windowed
        return [windowed if index in layers else whole for index in range(config.num_hidden_layers)]


class SequentialDecoder(Decoder):
    """Each block runs attention, then feed-forward. Arguments, defaults and state-dict names are Model Zoo 2.4's."""

    def __init__(self, **keys: Any) -> None:
        super().__init__(DecoderConfig(**keys))


class ParallelDecoder(Decoder):
    """Each block runs attention and feed-forward on the same input, as in GPT-J, GPT-NeoX and Falcon."""

    def __init__(self, **keys: Any) -> None:
        super().__init__(ParallelConfig(**keys))
