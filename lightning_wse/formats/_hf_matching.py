"""Finds the transformers family that can express a decoder, or the keys that keep the nearest one from it."""

from typing import Any, NamedTuple

from lightning_wse.models._config import DecoderConfig
from lightning_wse.models._description import Description
from lightning_wse.models._hf import _hub
from lightning_wse.models._hf._families import FAMILIES, native_keys
from lightning_wse.models._hf._family import BIASES, Family
from lightning_wse.models._keys import config_of, keys_of, merged
from lightning_wse.models._traits import AS_THEY_ARE, differences, traits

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
            found.append(Match(family, {}, ours, [str(error).partition(". ")[0]], len(AS_THEY_ARE)))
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
    # It would win over the one that is written into `rope_parameters`.
    base = {key: value for key, value in base.items() if key != "original_max_position_embeddings"}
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
