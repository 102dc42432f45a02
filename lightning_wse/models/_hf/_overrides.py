"""Lays `overrides` over a transformers config, which would itself pass over the keys that it does not read."""

from collections.abc import Mapping
from typing import Any

from lightning_wse._checks import check_choice
from lightning_wse.models._hf import _hub
from lightning_wse.models._keys import Keys, merged

_ORIGINAL = "original_max_position_embeddings"
_OF_ANY_ROPE = ("rope_type", "rope_theta", "partial_rotary_factor")
_OF_YARN = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")
_OF_ROPE_TYPE = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "proportional": ("factor",),
    "llama3": ("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _ORIGINAL, *_OF_YARN),
    "longrope": ("factor", _ORIGINAL, "attention_factor", "long_factor", "short_factor"),
}


def overridden(data: Mapping[str, Any], overrides: Mapping[str, Any]) -> Any:
    """The config object."""
    original = _hub.config_from(data)
    if "dtype" in overrides:
        raise ValueError("overrides: dtype has no effect, since the trainer's `precision` decides. Leave it out.")
    if overrides.get("tie_word_embeddings") and not getattr(original, "tie_word_embeddings", False):
        raise ValueError("overrides: tie_word_embeddings would drop the pretrained head. Leave it out.")
    config = _hub.config_from(_laid_over(original, data, overrides, "overrides"))
    if overrides:
        # Of copies, since building a model edits its config.
        before, after = (_hub.skeleton(_hub.config_from(_hub.config_data(each))) for each in (original, config))
        if dropped := sorted(before.state_dict().keys() - after.state_dict().keys()):
            raise ValueError(
                f"overrides: {len(dropped)} pretrained weights would be dropped, such as {dropped[0]}. "
                "Leave out the keys that change which weights the model has."
            )
    return config


def _laid_over(config: Any, data: Mapping[str, Any], overrides: Mapping[str, Any], path: str) -> Keys:
    result, known = merged(data, overrides, *overrides), config.to_dict()
    for key, value in overrides.items():
        check_choice(f"A key of {path}", key, [*known, "attn_implementation"])
        if not isinstance(value, Mapping) or not isinstance(data.get(key), Mapping):
            continue
        if key in config.sub_configs:
            result[key] = _laid_over(getattr(config, key), data[key], value, f"{path}.{key}")
        elif key == "rope_parameters":
            result[key] = _rope(data[key], value, f"{path}.{key}")
    # transformers lets the outer one win.
    if _ORIGINAL in result and _ORIGINAL in (overrides.get("rope_parameters") or ()):
        result[_ORIGINAL] = overrides["rope_parameters"][_ORIGINAL]
    return result


def _rope(own: Mapping[str, Any], overrides: Mapping[str, Any], path: str) -> Keys:
    if "rope_type" not in own:  # There is a set for each type of layer.
        for key, value in overrides.items():
            check_choice(f"A key of {path}", key, list(own))
            if not isinstance(value, Mapping) or not own[key]:
                raise ValueError(f"{path}.{key} must be a mapping, for a type of layer that has rotary positions.")
        return {**own, **{key: _rope(own[key], value, f"{path}.{key}") for key, value in overrides.items()}}
    given = {"rope_type" if key == "type" else key: value for key, value in overrides.items()}
    kind = given.get("rope_type", own["rope_type"])
    if kind != own["rope_type"]:
        check_choice(f"{path}.rope_type", kind, list(_OF_ROPE_TYPE))
        # The options of the old type go, and those that belong to the model stay.
        own = {
            key: value for key, value in own.items() if key not in ("type", *_OF_ROPE_TYPE.get(own["rope_type"], ()))
        }
    elif "rope_type" not in given and "factor" in own and given.get("factor", own["factor"]) != own["factor"]:
        raise ValueError(
            f"{path}: the pretrained model is scaled already, {kind!r} by {own['factor']}, and factor "
            f"{given['factor']} would replace that, not multiply it. If that is meant, give rope_type too."
        )
    known = dict.fromkeys((*_OF_ANY_ROPE, *_OF_ROPE_TYPE.get(kind, ()), *own))
    for key in given:
        check_choice(f"With rope_type {kind!r}, a key of {path}", key, list(known))
    return {**own, **given}
