"""The body of BERT, RoBERTa, ESM-2 and DPR: embeddings, and blocks that attend in both directions."""

import operator
from collections import OrderedDict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_wse.models._blocks import encoder_block
from lightning_wse.models._checks import check_indices
from lightning_wse.models._config import DecoderConfig
from lightning_wse.models._decoder_layers import rope_of
from lightning_wse.models._dtypes import compute_type
from lightning_wse.models._embedding import EmbeddingLayer, check_length
from lightning_wse.models._encoders._config import EncoderConfig
from lightning_wse.models._feed_forward import FeedForwardNetwork
from lightning_wse.models._initializers import Initializer, parse_initializer
from lightning_wse.models._masks import additive, create_attention_mask
from lightning_wse.models._positions import AlibiPositionEmbeddingLayer, RelativePositionEmbeddingLayer
from lightning_wse.models._rotary import RotaryPositionEmbeddingHelper
from lightning_wse.models._transformer import TransformerEncoder
from lightning_wse.models._weights import table
from lightning_wse.models._zoo_model import entries

Batch = Mapping[str, Tensor]
RateGroups = dict[str, tuple[list[str], float]]

_BY_TOKEN = ("attention_mask", "token_type_ids", "attention_span", "position_ids")
# Of the tokens in pretraining, 15% are chosen, and 80% of those are masked.
_SHARE_UNMASKED = 0.88


class Encoder(nn.Module):
    """Maps a batch to a state for each token. ``pooler``, if there is one, is for the caller to apply."""

    def __init__(self, config: EncoderConfig, *, pools: bool) -> None:
        super().__init__()
        self.config = config
        self.resolved = resolved = config.resolved()
        self.fill = fill = parse_initializer("initializer_range", config.default_initializer)
        width, epsilon = config.hidden_size, config.layer_norm_epsilon

        def block(index: int) -> nn.Module:
            depth = index + 1 if config.scale_qk_dot_by_layer_idx else 1
            return encoder_block(
                config,
                config.encoder_nonlinearity,
                fill,
                num_kv_groups=resolved.num_kv_groups,
                scale_qk_dot_by_d=resolved.scale_qk_dot_by_d,
                attention_logits_alpha=config.attention_logits_alpha / depth,
                logit_softcapping=config.attention_logit_softcapping,
            )

        self.embedding_layer = _Embeddings(config, _position_helper(config, resolved, fill), fill)
        self.embed_ln_f = nn.LayerNorm(width, epsilon) if config.embedding_layer_norm else nn.Identity()
        self.dropout_embd = nn.Dropout(resolved.embedding_dropout_rate or 0.0)
        last_norm = nn.LayerNorm(width, epsilon) if config.use_final_layer_norm else None
        self.transformer_encoder = TransformerEncoder(block, config.num_hidden_layers, last_norm)
        if pools:
            self.pooler = named(pooler=self.dense(width, config.pooler_activation))

    def forward(self, batch: Batch) -> Tensor:
        [ids] = entries(batch, "input_ids")
        if ids.ndim != 2:
            raise ValueError(f"input_ids must have the shape [batch, sequence], not {list(ids.shape)}.")
        for name in (each for each in _BY_TOKEN if each in batch):
            shaped(batch, name, *ids.shape)
        attends = batch["attention_mask"] != 0 if "attention_mask" in batch else torch.ones_like(ids, dtype=torch.bool)
        x = self.embedding_layer(ids, batch.get("position_ids"), batch.get("token_type_ids"), attends)
        x = self.dropout_embd(self.embed_ln_f(x))

        # Distances within a document do not depend on where it starts, so packed rows need no other positions.
        positions = torch.arange(ids.shape[1], device=x.device)
        helper, rotation, bias = self.embedding_layer.position_embed_helper, None, None
        if isinstance(helper, RotaryPositionEmbeddingHelper):
            check_length(len(positions), self.config.max_position_embeddings)
            rotation = helper(positions)
        elif helper is not None:
            bias = helper(positions, positions)
        mask, span = additive(~attends, compute_type(x))[:, None, None], batch.get("attention_span")
        if span is not None or bias is not None:
            others = create_attention_mask(positions, causal=False, attention_span=span, bias=bias, dtype=mask.dtype)
            mask = mask + others
        return self.transformer_encoder(x, mask, rotation=rotation)

    def dense(self, outputs: int, activation: str | None = None) -> FeedForwardNetwork:
        """A new layer for a head."""
        width = self.config.hidden_size
        return FeedForwardNetwork(width, [outputs], [activation], use_bias=True, kernel_initializer=self.fill)

    def rate_groups(self) -> RateGroups:
        by_width, by_filter = 1 / self.resolved.hidden_growth, 1 / self.resolved.filter_growth
        return {
            "embedding": (["*embedding*weight"], 1.0),
            "encoder_attention": (["*transformer_encoder*attn*dense*weight"], by_width),
            "encoder_input_ffn": (["*transformer_encoder*ffn.ffn.0.*weight"], by_width),
            "encoder_output_ffn": (["*transformer_encoder*ffn.ffn.1.*weight"], by_filter),
            "pooler": (["*pooler*weight"], by_width),
        }


class _Embeddings(EmbeddingLayer):
    def __init__(self, config: EncoderConfig, helper: nn.Module | None, fill: Initializer) -> None:
        kind = config.position_embedding_type
        super().__init__(
            config.vocab_size,
            config.hidden_size,
            max_position_embeddings=config.max_position_embeddings + config.first_position,
            position_embedding_type=kind if kind in ("learned", "fixed") else None,
            position_embed_helper=helper,
            initializer=fill,
        )
        self._config = config
        segments = config.segments
        self.segment_embeddings = table(segments, config.hidden_size, initializer=fill) if segments else None

    def forward(  # type: ignore[override]
        self, ids: Tensor, positions: Tensor | None, segments: Tensor | None, attends: Tensor
    ) -> Tensor:
        config = self._config
        check_indices("input_ids", ids, "vocab_size", config.vocab_size)
        x = self.word_embeddings(ids)
        if config.dropped_token is not None:
            kept = ids != config.dropped_token
            factors = _SHARE_UNMASKED * attends.sum(1, True) / (attends & kept).sum(1, True).clamp(min=1)
            x = (x * (factors * kept)[..., None]).to(x.dtype)
        if self.segment_embeddings is not None:
            segments = torch.zeros_like(ids) if segments is None else segments
            check_indices("token_type_ids", segments, "num_segments", config.segments)
            x = x + self.segment_embeddings(segments)
        if self.position_embeddings is not None:
            x = x + self.position_embeddings(self._rows(ids, positions))
        return x if config.embeddings_scale == 1 else x * config.embeddings_scale

    def _rows(self, ids: Tensor, positions: Tensor | None) -> Tensor:
        """Of the position table."""
        config = self._config
        if positions is None:
            check_length(ids.shape[1], config.max_position_embeddings)
        else:
            check_indices("position_ids", positions, "max_position_embeddings", config.max_position_embeddings)
        if not config.mask_padding_in_positional_embed:
            return torch.arange(ids.shape[1], device=ids.device) if positions is None else positions
        is_text = ids != config.pad_token_id
        return (is_text.cumsum(1) if positions is None else positions + 1) * is_text + config.pad_token_id


def _position_helper(config: EncoderConfig, resolved: DecoderConfig, fill: Initializer) -> nn.Module | None:
    if config.position_embedding_type == "rotary":
        rope = rope_of(resolved)
        if config.rope_frequency_factors is not None:
            rope.frequencies = [*map(operator.mul, rope.frequencies, config.rope_frequency_factors)]
        return rope
    if config.position_embedding_type == "alibi":
        trains, factor = config.alibi_trainable_slopes, config.pos_scaling_factor
        return AlibiPositionEmbeddingLayer(config.num_heads, alibi_trainable_slopes=trains, scaling_factor=factor)
    if config.position_embedding_type == "relative":
        return RelativePositionEmbeddingLayer(
            config.num_heads,
            num_relative_attention_buckets=config.num_relative_attention_buckets,
            bidirectional_relative_attention=True,
            initializer=fill,
        )
    return None


def named(**layers: nn.Module) -> nn.Sequential:
    """Layers in a row, under the names that Model Zoo's checkpoints have."""
    return nn.Sequential(OrderedDict(layers))


def shaped(batch: Batch, name: str, *shape: int) -> Tensor:
    """An entry that must have this shape, since another might broadcast and give a wrong loss. One number for each
    sample may have an axis of its own.
    """
    [found] = entries(batch, name)
    if (*found.shape, 1)[:2] != (*shape, 1)[:2] or found.ndim > 2:
        raise ValueError(f"The batch's {name} must have the shape {list(shape)}, not {list(found.shape)}.")
    return found.reshape(shape)


def states_at(states: Tensor, batch: Batch, name: str) -> Tensor:
    """Those of the tokens that an entry of the batch points to."""
    [positions] = entries(batch, name)
    positions = shaped(batch, name, len(states), positions.shape[-1])
    check_indices(name, positions, "sequence length", states.shape[1])
    return states.gather(1, positions.long()[..., None].expand(-1, -1, states.shape[-1]))
