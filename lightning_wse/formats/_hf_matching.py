"""Finds the transformers family that can express a decoder, or the keys that keep the nearest one from it."""

import math
from typing import Any, NamedTuple

from lightning_wse.models._config import DecoderConfig
from lightning_wse.models._decoder import rope_of
from lightning_wse.models._description import Description
from lightning_wse.models._hf import _hub
from lightning_wse.models._hf._families import FAMILIES, native_keys
from lightning_wse.models._hf._family import BIASES, Family, attention_scale
from lightning_wse.models._keys import config_of, keys_of, merged

_AS_THEY_ARE = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_heads", "filter_size", "position_embedding_type"),
    *("share_embedding_weights", "use_bias_in_output", "embedding_layer_norm", "norm_type", "layer_norm_epsilon"),
    *("norm_first_sandwich", "attention_logit_softcapping", "final_logit_softcapping", "clip_qkv", *BIASES),
)
_SYNONYMS = {"gelu_fast": "gelu_new", "swish": "silu"}
_OF_EXPERTS = ("num_experts", "top_k", "routing_algorithm", "normalize_expert_weights")
_DROPOUTS = ("dropout_rate", "embedding_dropout_rate", "attention_dropout_rate")
# Where the target has a bias that the source lacks, zeros stand in.
_FILLED = {
    *((key, False, True) for key in (*BIASES, "use_bias_in_output")),
    ("norm_type", "biasless-layernorm", "layernorm"),
}


class Match(NamedTuple):
    family: Family
    config: dict[str, Any]  # transformers'.
    target: DecoderConfig  # What that config means.
    obstacles: list[str]
    fillings: int


class _Rope(NamedTuple):
    """Scalings are alike if they turn the pairs alike."""

    keys: str
    numbers: list[float]

    def __repr__(self) -> str:
        return self.keys


def traits(config: DecoderConfig) -> dict[str, Any]:
    """What decides the function that given weights compute, apart from its factors. Each has the name of its key."""
    found = {key: getattr(config, key) for key in _AS_THEY_ARE} | {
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


def match(description: Description) -> Match:
    """The family that the model came from if that will still do, and else the one that needs the fewest zeros."""
    _hub.library()  # Its absence is no obstacle of any family's.
    ours, origin = config_of(description.config), description.origin
    own = origin.config if origin else {}
    found = []
    for family in sorted(FAMILIES.values(), key=lambda each: each.model_type != own.get("model_type")):
        is_own = family.model_type == own.get("model_type")
        try:
            found.append(_propose(family, ours, own if is_own else None))
        except ValueError as error:
            # The family has no such model at all, as for heads that do not divide its width.
            found.append(Match(family, {}, ours, [str(error).partition(". ")[0]], len(_AS_THEY_ARE)))
        if not found[-1].obstacles and (is_own or not found[-1].fillings):
            return found[-1]
    if usable := [each for each in found if not each.obstacles]:
        return min(usable, key=lambda each: each.fillings)
    # A family without experts, say, is further from a mixture than one whose experts differ.
    absent = {each.family: len(traits(ours).keys() - traits(each.target).keys()) for each in found}
    nearest = min(found, key=lambda each: (2 * len(each.obstacles) + each.fillings, absent[each.family]))
    raise ValueError(
        f"no model of transformers can express this one. The nearest, {nearest.family.architecture}, cannot express "
        f"{'; '.join(nearest.obstacles)}. Keep it as a .ckpt or .mdl file."
    )


def _propose(family: Family, ours: DecoderConfig, original: dict[str, Any] | None) -> Match:
    # transformers' default ids are those of one tokenizer.
    base = original or dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = _hub.config_data(_hub.config_from(merged(base, family.write(ours), "attn_config")))
    keys = native_keys(config)
    if original and native_keys(original) in (keys, keys_of(ours)):
        config, keys = original, native_keys(original)
    target = config_of(keys)
    different = differences(traits(ours), traits(target))
    hard = [each for each in different if not any(each == filled for filled in _FILLED)]
    obstacles = [f"{key}={mine!r:.160} (it has {theirs!r:.80})" for key, mine, theirs in hard]
    if ours.clip_qkv and ours.scale_qk_dot_by_layer_idx:
        obstacles.append("scale_qk_dot_by_layer_idx with clip_qkv")
    return Match(
        family, config | {"architectures": [family.architecture]}, target, obstacles, len(different) - len(hard)
    )


def lost_in_training(ours: DecoderConfig, target: DecoderConfig) -> list[str]:
    return [f"{key}={getattr(ours, key)}" for key in _DROPOUTS if getattr(ours, key) != getattr(target, key)]
