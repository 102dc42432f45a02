"""The families with LayerNorm and a plain feed-forward network."""

import math
from typing import Any, ClassVar

from lightning_wse.models._config import DecoderConfig
from lightning_wse.models._hf._family import (
    BIASES,
    DOWN,
    OUT,
    POSITIONS,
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

_GPT = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_heads": "n_head",
    "filter_size": "n_inner",
    "max_position_embeddings": "n_positions",
    "layer_norm_epsilon": "layer_norm_epsilon",
    "dropout_rate": "resid_pdrop",
    "embedding_dropout_rate": "embd_pdrop",
    "attention_dropout_rate": "attn_pdrop",
}
_SPELLED_OUT = {
    "hidden_size": "hidden_size",
    "num_hidden_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "dropout_rate": "hidden_dropout",
    "attention_dropout_rate": "attention_dropout",
}


def _megatron_block(attention: str) -> dict[str, str]:
    return {
        "norm1": "input_layernorm",
        "norm3": "post_attention_layernorm",
        **dict.fromkeys(QKV, f"{attention}.query_key_value"),
        OUT: f"{attention}.dense",
        UP: "mlp.dense_h_to_4h",
        DOWN: "mlp.dense_4h_to_h",
    }


class _GptLike(Family):
    same = _GPT
    activation_key = "activation_function"

    def layout(self, ours: DecoderConfig) -> Layout:
        inner = {"norm1": "ln_1", "norm3": "ln_2", OUT: "attn.c_proj", UP: "mlp.c_fc", DOWN: "mlp.c_proj"}
        outer = {TABLE: "wte", POSITIONS: "wpe", "ln_f": "ln_f"}
        return Layout("transformer", "h", outer, inner | dict.fromkeys(QKV, "attn.c_attn"))

    def _read(self, theirs: Any) -> Keys:
        keys: Keys = {"filter_size": theirs.n_inner or 4 * theirs.n_embd}
        return keys if getattr(theirs, "scale_attn_weights", True) else keys | {"attention_type": "dot_product"}


class Gpt2(_GptLike):
    model_type, architecture = "gpt2", "GPT2LMHeadModel"
    same = _GPT | {"scale_qk_dot_by_layer_idx": "scale_attn_by_inverse_layer_idx"}
    theirs_fixed: ClassVar = {"add_cross_attention": False}

    def layout(self, ours: DecoderConfig) -> Layout:
        return super().layout(ours)._replace(transposed=True)

    def _write(self, ours: DecoderConfig) -> Keys:
        return {"scale_attn_weights": ours.attention_type == "scaled_dot_product"}


class GptBigCode(_GptLike):
    model_type, architecture = "gpt_bigcode", "GPTBigCodeForCausalLM"
    theirs_fixed: ClassVar = {"add_cross_attention": False}

    def layout(self, ours: DecoderConfig) -> Layout:
        return super().layout(ours)._replace(by_group=True)

    def _read(self, theirs: Any) -> Keys:
        return super()._read(theirs) | grouped(1 if theirs.multi_query else theirs.n_head, theirs.n_head)

    def _write(self, ours: DecoderConfig) -> Keys:
        single = ours.num_kv_groups == 1
        return {
            "multi_query": single,
            "num_key_value_heads": 1 if single else ours.num_heads,
            "scale_attn_weights": ours.attention_type == "scaled_dot_product",
        }


class GptJ(_GptLike):
    model_type, architecture = "gptj", "GPTJForCausalLM"
    ours_fixed: ClassVar = {
        "parallel_blocks": True,
        "use_bias_in_output": True,
        **dict(zip(BIASES, (False, False, True), strict=True)),
    }
    # transformers' GPT-J does not read it, and so would run another model than the one that was trained.
    theirs_fixed: ClassVar = {"scale_attn_weights": True}

    def layout(self, ours: DecoderConfig) -> Layout:
        inner = {"norm1": "ln_1", OUT: "attn.out_proj", UP: "mlp.fc_in", DOWN: "mlp.fc_out"}
        inner |= {name: f"attn.{letter}_proj" for name, letter in zip(QKV, "qkv", strict=True)}
        return super().layout(ours)._replace(inner=inner, half_split=False)

    def _read(self, theirs: Any) -> Keys:
        return super()._read(theirs) | {"rotary_dim": theirs.rotary_dim or theirs.n_embd // theirs.n_head}

    def _write(self, ours: DecoderConfig) -> Keys:
        return {"rotary_dim": ours.rotary_dim or ours.head_size}


class GptNeoX(Family):
    model_type, architecture = "gpt_neox", "GPTNeoXForCausalLM"
    same: ClassVar = {
        "embedding_dropout_rate": "hidden_dropout",
        **_SPELLED_OUT,
        "filter_size": "intermediate_size",
        "layer_norm_epsilon": "layer_norm_eps",
        **dict.fromkeys(BIASES[:2], "attention_bias"),
    }
    ours_fixed: ClassVar = {"use_ffn_bias": True}
    activation_key = "hidden_act"

    def layout(self, ours: DecoderConfig) -> Layout:
        outer = {TABLE: "embed_in", "ln_f": "final_layer_norm"}
        return Layout("gpt_neox", "layers", outer, _megatron_block("attention"), head="embed_out", by_group=True)

    def _read(self, theirs: Any) -> Keys:
        keys = read_rope(theirs, theirs.hidden_size // theirs.num_attention_heads, may_be_partial=True)
        return keys | ({"parallel_blocks": True, "use_untied_layer_norm": True} if theirs.use_parallel_residual else {})

    def _write(self, ours: DecoderConfig) -> Keys:
        bias = ours.use_projection_bias_in_attention or ours.use_ffn_bias_in_attention
        return {"use_parallel_residual": ours.parallel, "attention_bias": bias, **write_rope(ours, may_be_partial=True)}


class Falcon(Family):
    model_type, architecture = "falcon", "FalconForCausalLM"
    same: ClassVar = {
        **_SPELLED_OUT,
        "filter_size": "ffn_hidden_size",
        "layer_norm_epsilon": "layer_norm_epsilon",
        "max_position_embeddings": "max_position_embeddings",
        **dict.fromkeys(BIASES, "bias"),
    }
    ours_fixed: ClassVar = {"embedding_dropout_rate": 0.0}
    activation_key = "activation"

    def layout(self, ours: DecoderConfig) -> Layout:
        inner = _megatron_block("self_attention")
        if ours.parallel and ours.use_untied_layer_norm:
            inner |= {"norm1": "ln_attn", "norm3": "ln_mlp"}
        return Layout("transformer", "h", {TABLE: "word_embeddings", "ln_f": "ln_f"}, inner, by_group=True)

    def _read(self, theirs: Any) -> Keys:
        heads, new = theirs.num_attention_heads, theirs.new_decoder_architecture
        keys = grouped(theirs.num_kv_heads if new else 1 if theirs.multi_query else heads, heads)
        if theirs.parallel_attn:
            if theirs.alibi:
                raise ValueError("the native decoder cannot express alibi=True with parallel_attn=True.")
            keys |= {
                "parallel_blocks": True,
                "use_untied_layer_norm": bool(new and theirs.num_ln_in_parallel_attn != 1),
            }
        elif new:
            raise ValueError("the native decoder cannot express new_decoder_architecture without parallel_attn.")
        head_size = theirs.hidden_size // heads
        if theirs.alibi:
            # Falcon scales the scores after it has added the bias.
            return keys | {"position_embedding_type": "alibi", "pos_scaling_factor": head_size**0.5}
        return keys | read_rope(theirs, head_size)

    def _write(self, ours: DecoderConfig) -> Keys:
        groups, heads, untied = ours.num_kv_groups, ours.num_heads, ours.use_untied_layer_norm
        new = ours.parallel and (untied or groups not in (1, heads))
        return {
            "parallel_attn": ours.parallel,
            "new_decoder_architecture": new,
            "num_ln_in_parallel_attn": 1 + untied if new else None,
            "multi_query": groups < heads,
            "num_kv_heads": groups if new else heads,
            "num_key_value_heads": groups,
            "alibi": ours.position_embedding_type == "alibi",
            "bias": any(getattr(ours, key) for key in BIASES),
            **write_rope(ours),
        }


class Bloom(Family):
    model_type, architecture = "bloom", "BloomForCausalLM"
    same = _SPELLED_OUT | {
        "num_hidden_layers": "n_layer",
        "num_heads": "n_head",
        "layer_norm_epsilon": "layer_norm_epsilon",
    }
    ours_fixed: ClassVar = {
        "position_embedding_type": "alibi",
        "embedding_layer_norm": True,
        "embedding_dropout_rate": 0.0,
        "nonlinearity": "gelu_fast",
    }
    # transformers leaves out the output biases under `slow_but_exact`.
    theirs_fixed: ClassVar = {"apply_residual_connection_post_layernorm": False, "slow_but_exact": False}

    def layout(self, ours: DecoderConfig) -> Layout:
        outer = {TABLE: "word_embeddings", "embedding_ln_f": "word_embeddings_layernorm", "ln_f": "ln_f"}
        return Layout("transformer", "h", outer, _megatron_block("self_attention"), by_group=True)

    def _read(self, theirs: Any) -> Keys:
        return {"filter_size": 4 * theirs.hidden_size}


class Mpt(Family):
    model_type, architecture = "mpt", "MptForCausalLM"
    same: ClassVar = {
        "hidden_size": "d_model",
        "num_hidden_layers": "n_layers",
        "num_heads": "n_heads",
        "max_position_embeddings": "max_seq_len",
        "layer_norm_epsilon": "layer_norm_epsilon",
    }
    ours_fixed: ClassVar = {
        "position_embedding_type": "alibi",
        "norm_type": "biasless-layernorm",
        "embedding_dropout_rate": 0.0,
        **dict.fromkeys(BIASES, False),
    }
    # transformers reads none of these, and so would run another model than the one that was trained.
    theirs_fixed: ClassVar = {
        "expansion_ratio": 4,
        "no_bias": True,
        "logit_scale": None,
        "attn_config.attn_type": "multihead_attention",
        "attn_config.alibi": True,
        "attn_config.alibi_bias_max": 8,
        "attn_config.prefix_lm": False,
        "attn_config.qk_ln": False,
    }

    def layout(self, ours: DecoderConfig) -> Layout:
        inner = {"norm1": "norm_1", "norm3": "norm_2", OUT: "attn.out_proj", UP: "ffn.up_proj", DOWN: "ffn.down_proj"}
        return Layout(
            "transformer", "blocks", {TABLE: "wte", "ln_f": "norm_f"}, inner | dict.fromkeys(QKV, "attn.Wqkv")
        )

    def _read(self, theirs: Any) -> Keys:
        attention, root = theirs.attn_config, (theirs.d_model // theirs.n_heads) ** 0.5
        return {
            "filter_size": 4 * theirs.d_model,
            "clip_qkv": attention.clip_qkv or None,
            "attention_logits_alpha": attention.softmax_scale * root if attention.softmax_scale else 1.0,
            **dict.fromkeys(("dropout_rate", "attention_dropout_rate"), float(attention.attn_pdrop)),
        }

    def _write(self, ours: DecoderConfig) -> Keys:
        scale = attention_scale(ours)
        attention = {
            "clip_qkv": ours.clip_qkv and float(ours.clip_qkv),
            "softmax_scale": None if math.isclose(scale, ours.head_size**-0.5) else float(scale),
            # transformers takes only a whole number here.
            "attn_pdrop": 0,
        }
        return {"attn_config": attention}
