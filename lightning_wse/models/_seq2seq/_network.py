"""The two stacks of T5 and the original Transformer, with their embeddings and the head."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_wse.models._attention import MultiheadAttention
from lightning_wse.models._checks import check_indices
from lightning_wse.models._dtypes import compute_type
from lightning_wse.models._feed_forward import FeedForwardNetwork
from lightning_wse.models._masks import additive, create_attention_mask
from lightning_wse.models._norms import get_norm
from lightning_wse.models._positions import (
    FixedPositionEmbeddingLayer,
    LearnedPositionEmbeddingLayer,
    RelativePositionEmbeddingLayer,
)
from lightning_wse.models._seq2seq._config import Side, T5Config
from lightning_wse.models._seq2seq._parametrization import fills_of
from lightning_wse.models._transformer import (
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)
from lightning_wse.models._weights import linear, table, tied_linear


class EncoderDecoder(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        source, target = config.encoder, config.decoder
        norm = partial(get_norm(config.norm_type), config.d_model, eps=config.layer_norm_epsilon)
        self._logits_scale = config.logits_scale
        self.encoder_embeddings = _Embeddings(config, source, None)
        shared = self.encoder_embeddings.word_embeddings if config.share_encoder_decoder_embedding else None
        self.decoder_embeddings = _Embeddings(config, target, shared)
        self.encoder = TransformerEncoder(lambda _: _block(config, source), source.layers, norm())
        self.decoder = TransformerDecoder(lambda _: _block(config, target), target.layers, norm())
        self.dropout = nn.Dropout(config.dropout_rate if config.use_dropout_outside_residual_path else 0.0)
        self.lm_head = (
            tied_linear(self.decoder_embeddings.word_embeddings, bias=False)
            if config.share_embedding_weights
            else linear(config.d_model, target.vocab_size, bias=False, initializer=fills_of(config, target).others)
        )

    def forward(self, input_ids: Tensor, decoder_input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """What the head takes. The factor on the logits is in it already, so that 16 bits do not overflow."""
        source, bias = self.encoder_embeddings(input_ids)
        dtype = compute_type(source)
        # Each mask is made once, since one that a block made would be saved for backward by each.
        mask = padding = None if attention_mask is None else additive(attention_mask == 0, dtype)[:, None, None]
        if bias is not None:
            mask = bias[None].to(dtype).contiguous()
            mask = mask if padding is None else mask + padding
        memory = self.dropout(self.encoder(source, mask))

        target, bias = self.decoder_embeddings(decoder_input_ids)
        positions = torch.arange(target.shape[1], device=target.device)
        mask = None if bias is None else create_attention_mask(positions, bias=bias, dtype=dtype)
        x = self.dropout(self.decoder(target, memory, mask, memory_mask=padding))
        return x if self._logits_scale == 1 else x * self._logits_scale


class _Embeddings(nn.Module):
    """One stack's, under the names of `EmbeddingLayer`. The token table may be the other stack's."""

    def __init__(self, config: T5Config, side: Side, shared: nn.Embedding | None) -> None:
        super().__init__()
        fills, kind = fills_of(config, side), config.position_embedding_type
        self._side, self._scale = side, config.embeddings_scale
        self.word_embeddings = shared or table(side.vocab_size, config.d_model, initializer=fills.tables)
        positions: nn.Module | None = None
        biases = None
        if kind == "fixed":
            positions = FixedPositionEmbeddingLayer(side.positions, config.d_model)
        elif kind == "learned_absolute":
            positions = LearnedPositionEmbeddingLayer(side.positions, config.d_model, initializer=fills.tables)
        else:
            biases = RelativePositionEmbeddingLayer(
                config.num_heads,
                num_relative_attention_buckets=config.relative_attention_num_buckets,
                max_relative_positions=config.relative_attention_max_distance,
                bidirectional_relative_attention=side.prefix == "src",
                initializer=fills.others,
            )
        self.position_embeddings, self.position_embed_helper = positions, biases
        # Two dropouts in a row are one that keeps the square of the share.
        twice = config.use_pre_encoder_decoder_dropout
        self.dropout = nn.Dropout(1 - (1 - config.dropout_rate) ** 2 if twice else config.dropout_rate)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """The stack's input, and the bias on its self-attention."""
        side = self._side
        name = "input_ids" if side.prefix == "src" else "decoder_input_ids"
        if ids.ndim != 2:
            raise ValueError(f"{name} must have the shape [batch, sequence], not {list(ids.shape)}.")
        check_indices(name, ids, f"{side.prefix}_vocab_size plus extra_ids", side.vocab_size)
        x = self.word_embeddings(ids)
        positions = torch.arange(ids.shape[1], device=x.device)
        if self.position_embeddings is not None:
            if len(positions) > side.positions:
                raise ValueError(
                    f"{name} has {len(positions)} tokens a row, but {side.prefix}_max_position_embeddings is "
                    f"{side.positions}. Raise it, or lower {side.prefix}_max_sequence_length."
                )
            x = x + self.position_embeddings(positions)
        bias = None if self.position_embed_helper is None else self.position_embed_helper(positions, positions)
        return self.dropout(x if self._scale == 1 else x * self._scale), bias


def _block(config: T5Config, side: Side) -> nn.Module:
    fills = fills_of(config, side)

    def attention() -> MultiheadAttention:
        layer = MultiheadAttention(
            config.d_model,
            config.num_heads,
            config.num_heads * config.d_kv,
            config.dropout_rate,
            use_projection_bias=config.use_projection_bias_in_attention,
            attention_type="dot_product",
            attention_logits_alpha=side.attention_scale,
            softmax_dtype_fp32=config.attention_softmax_fp32,
            attention_initializer=fills.attention,
            output_layer_initializer=fills.attention_output,
        )
        if not (queries := layer.proj_q_dense_layer.weight).is_meta:
            queries.detach().mul_(config.d_kv**-0.5)
        return layer

    keys: dict[str, Any] = {
        "dropout": config.dropout_rate,
        "norm_type": config.norm_type,
        "layer_norm_eps": config.layer_norm_epsilon,
        "norm_first": config.use_pre_encoder_decoder_layer_norm,
        "self_attn": attention(),
        **({"multihead_attn": attention()} if side.prefix == "tgt" else {}),
        "ffn": FeedForwardNetwork(
            config.d_model,
            [config.d_ff, config.d_model],
            [side.nonlinearity, None],
            [config.dropout_rate if config.relu_dropout_rate is None else config.relu_dropout_rate, None],
            config.has_ffn_bias,
            kernel_initializer=fills.ffn_input,
            output_layer_initializer=fills.ffn_output,
        ),
    }
    kind = TransformerEncoderLayer if side.prefix == "src" else TransformerDecoderLayer
    return kind(config.d_model, config.num_heads, **keys)
