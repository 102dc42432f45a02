"""Checks a decoder's arguments, and fills in those whose default depends on another."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from lightning_wse._checks import check_choice, check_limit, check_positive, check_rates, check_sizes, given
from lightning_wse.models._attention import ATTENTION_TYPES
from lightning_wse.models._checks import check_options, divide
from lightning_wse.models._config import DecoderConfig
from lightning_wse.models._feed_forward import NONLINEARITIES
from lightning_wse.models._moe import MoEConfig
from lightning_wse.models._norms import NORMS

_MOST_LAYERS = 4096
_SIZES = "vocab_size hidden_size num_hidden_layers num_heads filter_size max_position_embeddings"
_OPTIONAL_SIZES = "attention_inner_dim attention_sliding_window_length"
_FACTORS = """rope_theta pos_scaling_factor embeddings_scale layer_norm_epsilon initializer_range attention_logits_alpha
    attention_logit_softcapping final_logit_softcapping clip_qkv mup_base_hidden_size mup_base_filter_size
    output_logits_alpha output_logits_scale loss_weight"""
# Model Zoo takes these, but no shipped file uses them. Beside None, each may have the values that turn it off.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "position_embedding_offset": (0,),
    "constant_pos_embedding": (),
    "fixed_sparse_attention": (),
    "attention_chunk_size": (),
    "attention_vertical_column_spacing": (),
    "attention_vertical_column_width": (),
    "num_memory_tokens_per_chunk": (),
    "attn_memory_chunk_size": (),
    "rel_distance_mode": ("default",),
    "rel_distance_extra_args": ({},),
    "lr_adjustment_groups": ({},),
    "extra_ffn_params": ({}, {"static_dual_expert": False}),
}


def resolve(given: DecoderConfig) -> DecoderConfig:
    """A checked copy, in which `moe` is None unless there is a mixture, and `num_kv_groups` is always present."""
    config = copy.deepcopy(given)
    if config.embedding_dropout_rate is None:
        config.embedding_dropout_rate = config.dropout_rate
    if config.attention_dropout_rate is None:
        config.attention_dropout_rate = config.dropout_rate
    if config.scale_qk_dot_by_d is None:
        config.scale_qk_dot_by_d = config.mup and not config.parallel
    _check_values(config)
    _check_combinations(config)
    _warn_of_idle_keys(config)
    width = "hidden_size" if config.attention_inner_dim is None else "attention_inner_dim"
    head_size = divide(width, getattr(config, width), "num_heads", config.num_heads)
    config.extra_attention_params = {"num_kv_groups": _num_kv_groups(config)}
    if config.position_embedding_type == "rotary":
        config.rotary_dim = _rotary_dim(config.rotary_dim, config.hidden_size // config.num_heads, head_size)
    if config.loss_scaling == "num_tokens" and config.loss_weight != 1:
        warnings.warn(
            f"loss_weight={config.loss_weight} is reset to 1: it needs loss_scaling='batch_size'.", stacklevel=4
        )
        config.loss_weight = 1.0
    if isinstance(config.moe, Mapping):
        check_options("moe", config.moe, MoEConfig)
        config.moe = MoEConfig(**config.moe)
    if config.moe is not None and config.moe.total_experts <= 1:
        config.moe = None
    if config.moe and config.moe.sinkhorn_n_iters != 1 and config.moe.router_selection_nonlinearity != "sinkhorn":
        warnings.warn(
            "Setting moe.sinkhorn_n_iters has no effect without router_selection_nonlinearity='sinkhorn'.", stacklevel=4
        )
    return config


def _check_values(config: DecoderConfig) -> None:
    def values(names: str) -> dict[str, Any]:
        return {name: getattr(config, name) for name in names.split()}

    check_sizes(**values(_SIZES), **given(**values(_OPTIONAL_SIZES)))
    check_limit("num_hidden_layers", config.num_hidden_layers, _MOST_LAYERS)
    check_rates(**values("dropout_rate embedding_dropout_rate attention_dropout_rate"))
    check_positive(**given(**values(_FACTORS)))
    positions = ["learned", "rotary", "fixed", "relative", *([] if config.parallel else ["alibi"]), None]
    check_choice("position_embedding_type", config.position_embedding_type, positions)
    check_choice("norm_type", config.norm_type, NORMS)
    check_choice("nonlinearity", config.nonlinearity, NONLINEARITIES)
    check_choice("attention_type", config.attention_type, ATTENTION_TYPES)
    check_choice("attention_module", config.attention_module, ("aiayn_attention", "multiquery_attention"))
    check_choice("loss_scaling", config.loss_scaling, ("num_tokens", "batch_size"))
    check_choice("recompute_activations", config.recompute_activations, (True, False, None))
    check_choice("compile_blocks", config.compile_blocks, (True, False))
    for name, harmless in _UNSUPPORTED.items():
        if (value := getattr(config, name)) is not None and value not in harmless:
            raise ValueError(f"{name} is {value!r}, but only its default is supported. Remove it.")


def _check_combinations(config: DecoderConfig) -> None:
    if (config.mup_base_hidden_size is None) != (config.mup_base_filter_size is None):
        raise ValueError("muP needs both mup_base_hidden_size and mup_base_filter_size. Give both, or neither.")
    if config.mup and config.output_logits_scale is not None:
        raise ValueError("output_logits_scale cannot be used with mup_base_hidden_size. Use output_logits_alpha.")
    if config.attention_sink_tokens:
        check_sizes(attention_sink_tokens=config.attention_sink_tokens)
        if config.attention_sliding_window_length is None:
            raise ValueError(
                "attention_sink_tokens needs attention_sliding_window_length: without it no key is hidden."
            )
    if (layers := config.sliding_window_layers) is not None:
        if config.sliding_window_every_other_decoder_layer:
            raise ValueError("Give sliding_window_layers or sliding_window_every_other_decoder_layer, not both.")
        if not isinstance(layers, list | tuple) or any(each not in range(config.num_hidden_layers) for each in layers):
            last = config.num_hidden_layers - 1
            raise ValueError(f"sliding_window_layers is {layers!r:.80}; give a list of blocks from 0 to {last}.")
    if config.parallel and config.pos_scaling_type.lower() == "llama3":
        raise ValueError("pos_scaling_type='llama3' is not for parallel blocks; use 'linear', 'yarn' or 'longrope'.")


def _warn_of_idle_keys(config: DecoderConfig) -> None:
    positions = config.position_embedding_type
    needs = {
        "position_embedding_type='rotary'": (
            positions == "rotary",
            "rotary_dim rope_theta pos_scaling_type pos_scaling_extra_args",
        ),
        "rotary or ALiBi positions": (positions in ("rotary", "alibi"), "pos_scaling_factor"),
        "position_embedding_type='alibi'": (positions == "alibi", "alibi_trainable_slopes"),
        "position_embedding_type='relative'": (positions == "relative", "num_relative_attention_buckets"),
        "mup_base_hidden_size": (config.mup, "output_logits_alpha scale_output_logits_by_d"),
        "attention_sliding_window_length": (
            config.attention_sliding_window_length is not None,
            "sliding_window_every_other_decoder_layer sliding_window_layers",
        ),
        "compute_eval_metrics": (config.compute_eval_metrics, "token_bytes"),
    }
    defaults = {each.name: each.default for each in dataclasses.fields(config)}
    for need, (met, names) in needs.items():
        idle = [name for name in names.split() if getattr(config, name) not in (None, defaults[name])]
        if idle and not met:
            warnings.warn(f"Setting {' and '.join(idle)} has no effect without {need}.", stacklevel=5)


def _num_kv_groups(config: DecoderConfig) -> int:
    params = config.extra_attention_params or {}
    for key in params:
        check_choice("A key of extra_attention_params", key, ("num_kv_groups",))
    multiquery = config.attention_module == "multiquery_attention"
    groups = params.get("num_kv_groups", 1 if multiquery else config.num_heads)
    if not multiquery and groups != config.num_heads:
        raise ValueError("extra_attention_params.num_kv_groups needs attention_module='multiquery_attention'.")
    divide("num_heads", config.num_heads, "num_kv_groups", groups)
    return groups


def _rotary_dim(given: int | None, hidden_per_head: int, head_size: int) -> int:
    rotary_dim = hidden_per_head // 4 if given is None else given
    if rotary_dim % 2 or not 0 < rotary_dim <= head_size:
        origin = " (by default a quarter of the head)" if given is None else ""
        raise ValueError(f"rotary_dim is {rotary_dim}{origin}; give an even number from 2 to {head_size}.")
    return rotary_dim
