"""Llama and its descendants."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

from lightning_wse.models._config import DecoderConfig
from lightning_wse.models._hf._family import (
    BIASES,
    DOWN,
    GATE,
    GATED_ACTIVATIONS,
    OUT,
    QKV,
    TABLE,
    UP,
    Family,
    Layout,
    attention_scale,
    grouped,
)
from lightning_wse.models._hf._rope import read_rope, write_rope
from lightning_wse.models._keys import Keys

_SAME = {
    "hidden_size": "hidden_size",
    "num_hidden_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "filter_size": "intermediate_size",
    "layer_norm_epsilon": "rms_norm_eps",
    "attention_dropout_rate": "attention_dropout",
}
_ATTENTION = {**dict(zip(QKV, (f"self_attn.{each}_proj" for each in "qkv"), strict=True)), OUT: "self_attn.o_proj"}
_NORMS = {"norm1": "input_layernorm", "norm3": "post_attention_layernorm"}
_MLP = {UP: "mlp.up_proj", GATE: "mlp.gate_proj", DOWN: "mlp.down_proj"}


class _LlamaLike(Family):
    ours_fixed: ClassVar[Mapping[str, Any]] = {"norm_type": "rmsnorm", "dropout_rate": 0.0}
    activation_key = "hidden_act"
    activations = GATED_ACTIVATIONS

    def layout(self, ours: DecoderConfig) -> Layout:
        return Layout("model", "layers", {TABLE: "embed_tokens", "ln_f": "norm"}, _ATTENTION | _NORMS | _MLP)

    def _read(self, theirs: Any) -> Keys:
        heads = theirs.num_attention_heads
        head_size = theirs.head_dim or theirs.hidden_size // heads
        return {
            **{key: False for key in BIASES if key not in self.same},
            "attention_inner_dim": None if heads * head_size == theirs.hidden_size else heads * head_size,
            **grouped(theirs.num_key_value_heads or heads, heads),
            **read_rope(theirs, head_size),
        }

    def _write(self, ours: DecoderConfig) -> Keys:
        keys = {"head_dim": ours.head_size, "num_key_value_heads": ours.num_kv_groups, **write_rope(ours)}
        if "attention_bias" in self.same.values():
            keys["attention_bias"] = ours.use_projection_bias_in_attention or ours.use_ffn_bias_in_attention
        return keys


class Llama(_LlamaLike):
    model_type, architecture = "llama", "LlamaForCausalLM"
    same = _SAME | dict(zip(BIASES, ("attention_bias", "attention_bias", "mlp_bias"), strict=True))


class Mistral(_LlamaLike):
    model_type, architecture = "mistral", "MistralForCausalLM"
    same = _SAME | {"attention_sliding_window_length": "sliding_window"}
    # With it, transformers builds a Ministral.
    theirs_fixed: ClassVar = {"layer_types": None}


class Mixtral(Mistral):
    model_type, architecture = "mixtral", "MixtralForCausalLM"

    def layout(self, ours: DecoderConfig) -> Layout:
        experts = {
            part.replace("ffn.", f"ffn.experts.experts.{index}.", 1): f"block_sparse_moe.experts.{index}.{name}"
            for index in range(ours.moe.num_experts if ours.moe else 0)
            for part, name in ((GATE, "w1"), (DOWN, "w2"), (UP, "w3"))
        }
        inner = _ATTENTION | _NORMS | experts | {"ffn.gate": "block_sparse_moe.gate"}
        return super().layout(ours)._replace(inner=inner)

    def _read(self, theirs: Any) -> Keys:
        if theirs.num_local_experts < 2:
            raise ValueError(f"the native decoder cannot express num_local_experts={theirs.num_local_experts}.")
        if theirs.router_jitter_noise:
            warnings.warn("The native decoder trains without router_jitter_noise.", stacklevel=2)
        moe = {"num_experts": theirs.num_local_experts, "top_k": theirs.num_experts_per_tok}
        return super()._read(theirs) | {"moe": moe | {"load_balancing_loss_coef": theirs.router_aux_loss_coef}}

    def _write(self, ours: DecoderConfig) -> Keys:
        keys = super()._write(ours)
        if moe := ours.moe:
            keys |= {"num_local_experts": max(moe.num_experts, 2), "num_experts_per_tok": moe.top_k}
            keys["router_aux_loss_coef"] = float(moe.load_balancing_loss_coef or 0)
        return keys


class Gemma2(_LlamaLike):
    model_type, architecture = "gemma2", "Gemma2ForCausalLM"
    same = _SAME | dict.fromkeys(BIASES[:2], "attention_bias")
    theirs_fixed: ClassVar = {"use_bidirectional_attention": None}
    activation_key = "hidden_activation"

    def layout(self, ours: DecoderConfig) -> Layout:
        norms = {"norm1": "input", "norm1_post": "post_attention", "norm3": "pre_feedforward"}
        inner = {key: f"{name}_layernorm" for key, name in (norms | {"norm3_post": "post_feedforward"}).items()}
        return super().layout(ours)._replace(inner=_ATTENTION | _MLP | inner, norm_offset=True)

    def _read(self, theirs: Any) -> Keys:
        keys = super()._read(theirs) | {
            "norm_first_sandwich": True,
            "embeddings_scale": theirs.hidden_size**0.5,
            "attention_logits_alpha": (theirs.head_dim / theirs.query_pre_attn_scalar) ** 0.5,
            "attention_logit_softcapping": theirs.attn_logit_softcapping,
            "final_logit_softcapping": theirs.final_logit_softcapping,
        }
        layers = [index for index, kind in enumerate(theirs.layer_types) if kind == "sliding_attention"]
        if layers:
            keys["attention_sliding_window_length"] = theirs.sliding_window
            # Model Zoo's own key where it will do, so that Model Zoo can run the result.
            if layers == list(range(1, theirs.num_hidden_layers, 2)):
                keys["sliding_window_every_other_decoder_layer"] = True
            elif len(layers) < theirs.num_hidden_layers:
                keys["sliding_window_layers"] = layers
        return keys

    def _write(self, ours: DecoderConfig) -> Keys:
        scalar, windowed = attention_scale(ours) ** -2, ours.windowed_layers
        caps = {"attn": ours.attention_logit_softcapping, "final": ours.final_logit_softcapping}
        return super()._write(ours) | {
            "query_pre_attn_scalar": round(scalar) if math.isclose(scalar, round(scalar)) else ours.head_size,
            **{f"{name}_logit_softcapping": cap and float(cap) for name, cap in caps.items()},
            # transformers makes the window's mask even if no block uses it.
            "sliding_window": ours.attention_sliding_window_length or ours.max_position_embeddings,
            "layer_types": [
                "sliding_attention" if index in windowed else "full_attention"
                for index in range(ours.num_hidden_layers)
            ],
        }
