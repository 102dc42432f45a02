"""The layers that a decoder's config stands for."""

import dataclasses
from collections.abc import Callable
from functools import partial

from torch import nn

from lightning_wse.models._attention import MultiheadAttention
from lightning_wse.models._config import DecoderConfig
from lightning_wse.models._feed_forward import FeedForwardNetwork
from lightning_wse.models._initializers import Initializer
from lightning_wse.models._moe import SparseMoEBlock
from lightning_wse.models._parametrization import DecoderInitializers
from lightning_wse.models._positions import AlibiPositionEmbeddingLayer, RelativePositionEmbeddingLayer
from lightning_wse.models._rotary import RotaryPositionEmbeddingHelper
from lightning_wse.models._transformer import TransformerDecoderLayer


def rope_of(config: DecoderConfig) -> RotaryPositionEmbeddingHelper:
    return RotaryPositionEmbeddingHelper(
        config.max_position_embeddings,
        config.rotary_dim or 0,
        rope_theta=config.rope_theta,
        pos_scaling_factor=config.pos_scaling_factor,
        pos_scaling_type=config.pos_scaling_type,
        pos_scaling_extra_args=config.pos_scaling_extra_args,
    )


def position_helper(config: DecoderConfig, fill: Initializer) -> nn.Module | None:
    if config.position_embedding_type == "rotary":
        return rope_of(config)
    if config.position_embedding_type == "alibi":
        return AlibiPositionEmbeddingLayer(
            config.num_heads,
            alibi_trainable_slopes=config.alibi_trainable_slopes,
            scaling_factor=config.pos_scaling_factor,
        )
    if config.position_embedding_type == "relative":
        return RelativePositionEmbeddingLayer(
            config.num_heads, num_relative_attention_buckets=config.num_relative_attention_buckets, initializer=fill
        )
    return None


def decoder_block(config: DecoderConfig, fills: DecoderInitializers, index: int) -> TransformerDecoderLayer:
    attention = MultiheadAttention(
        config.hidden_size,
        config.num_heads,
        config.attention_inner_dim,
        config.attention_dropout_rate or 0.0,
        num_kv_groups=config.num_kv_groups,
        use_projection_bias=config.use_projection_bias_in_attention,
        use_ffn_bias=config.use_ffn_bias_in_attention,
        attention_type=config.attention_type,
        scale_qk_dot_by_d=bool(config.scale_qk_dot_by_d),
        attention_logits_alpha=config.attention_logits_alpha / (index + 1 if config.scale_qk_dot_by_layer_idx else 1),
        logit_softcapping=config.attention_logit_softcapping,
        softmax_dtype_fp32=config.attention_softmax_fp32,
        clip_qkv=config.clip_qkv,
        attention_initializer=fills.qkv,
        output_layer_initializer=fills.attention_output,
    )
    hidden, inner = config.hidden_size, config.filter_size
    make_ffn: Callable[..., nn.Module]
    if config.moe:
        moe = dataclasses.replace(config.moe, gate_initializer=fills.router)
        make_ffn = partial(SparseMoEBlock, hidden, inner, moe, config.nonlinearity)
    else:
        make_ffn = partial(FeedForwardNetwork, hidden, [inner, hidden], [config.nonlinearity, None])
    return TransformerDecoderLayer(
        hidden,
        config.num_heads,
        dropout=config.dropout_rate,
        norm_type=config.norm_type,
        layer_norm_eps=config.layer_norm_epsilon,
        norm_first=True,
        norm_first_sandwich=config.norm_first_sandwich,
        add_cross_attention=False,
        parallel=config.parallel,
        use_untied_layer_norm=config.use_untied_layer_norm,
        self_attn=attention,
        ffn=make_ffn(
            use_bias=config.use_ffn_bias, kernel_initializer=fills.ffn_input, output_layer_initializer=fills.ffn_output
        ),
    )
