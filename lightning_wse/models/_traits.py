"""What two configs must share for the same weights to compute the same function."""

import math
from typing import Any, NamedTuple

from lightning_wse.models._config import DecoderConfig
from lightning_wse.models._decoder_layers import rope_of
from lightning_wse.models._hf._family import BIASES, attention_scale

AS_THEY_ARE = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_heads", "filter_size", "position_embedding_type"),
    *("share_embedding_weights", "use_bias_in_output", "embedding_layer_norm", "norm_type", "layer_norm_epsilon"),
    *("norm_first_sandwich", "attention_logit_softcapping", "final_logit_softcapping", "clip_qkv", *BIASES),
)
_SYNONYMS = {"gelu_fast": "gelu_new", "swish": "silu"}
_OF_EXPERTS = ("num_experts", "top_k", "routing_algorithm", "normalize_expert_weights")
# Keys of transformers that say how a model was stored, or repeat a part of `rope_parameters`.
INCIDENTAL = ("dtype", "architectures", "use_cache", "original_max_position_embeddings")


class _Rope(NamedTuple):
    """Scalings are alike if they turn the pairs alike."""

    keys: str
    numbers: list[float]

    def __repr__(self) -> str:
        return self.keys


def traits(config: DecoderConfig) -> dict[str, Any]:
    """What decides the function that given weights compute, apart from its factors. Each has the name of its key."""
    found = {key: getattr(config, key) for key in AS_THEY_ARE} | {
        "parallel_blocks": config.parallel,
        "nonlinearity": _SYNONYMS.get(config.nonlinearity, config.nonlinearity),
        "attention_inner_dim": config.head_size * config.num_heads,
        "extra_attention_params.num_kv_groups": config.num_kv_groups,
        "attention_sliding_window_length": config.attention_sliding_window_length if config.windowed_layers else None,
        "moe": config.moe is not None,
    }
    if config.parallel:
        found["use_untied_layer_norm"] = config.use_untied_layer_norm
    if config.windowed_layers:
        found |= {
            "sliding_window_layers": config.windowed_layers,
            "attention_sink_tokens": config.attention_sink_tokens or 0,
        }
    if config.position_embedding_type == "alibi":
        found |= {key: getattr(config, key) for key in ("pos_scaling_factor", "alibi_trainable_slopes")}
    if config.position_embedding_type == "rotary":
        rope, numbers = rope_of(config), []
        for length in (1, config.max_position_embeddings):
            numbers += [
                each / plain
                for each, plain in zip(rope._frequencies_at(length), rope._unscaled.frequencies, strict=True)
            ]
        keys = f"{config.pos_scaling_type!r} by {config.pos_scaling_factor}"
        keys += f" with {config.pos_scaling_extra_args!r:.120}" if config.pos_scaling_extra_args else ""
        found |= {"rotary_dim": config.rotary_dim, "rope_theta": config.rope_theta}
        found["pos_scaling_type"] = _Rope(keys, [rope.amplitude, *numbers])
    if moe := config.moe:
        selection = moe.router_selection_nonlinearity or "softmax"
        found |= {f"moe.{key}": getattr(moe, key) for key in _OF_EXPERTS} | {
            "moe.num_shared_experts": moe.num_shared_experts or 0,
            "moe.null_expert_bias": moe.null_expert_bias or 0,
            "moe.router_selection_nonlinearity": selection,
            "moe.router_weighting_nonlinearity": moe.router_weighting_nonlinearity or selection,
        }
    return found


def factors(config: DecoderConfig) -> dict[str, Any]:
    return {
        "embeddings_scale": config.embeddings_scale,
        "the factor on attention scores": attention_scale(config),
        "scale_qk_dot_by_layer_idx": config.scale_qk_dot_by_layer_idx,
        "the factor on logits": config.logits_scale,
    }


def differences(first: dict[str, Any], second: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """A trait that only one side has follows from another in which they differ."""
    keys = [key for key in first if key in second and not _alike(first[key], second[key])]
    if "rotary_dim" in keys:  # Then the scalings cannot be compared.
        keys = [key for key in keys if key != "pos_scaling_type"]
    return [(key, first[key], second[key]) for key in keys]


def _alike(first: Any, second: Any) -> bool:
    if isinstance(first, _Rope):
        return len(first.numbers) == len(second.numbers) and all(map(_alike, first.numbers, second.numbers))
    both_numbers = isinstance(first, int | float) and isinstance(second, int | float)
    return math.isclose(first, second, rel_tol=1e-12) if both_numbers else bool(first == second)
