"""The RoPE keys of transformers 4, which passes over `rope_parameters` and would silently take its defaults."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from lightning_wse.models._hf import _hub

_ORIGINAL = "original_max_position_embeddings"
_NEOX_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


def older_keys(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """To be written beside the config's own. None if there are none that mean the same to both versions."""
    rope = config.get("rope_parameters")
    if any(isinstance(each, Mapping) and each.get("rope_parameters") for each in config.values()):
        return None
    if not rope:
        return {}
    if "rope_type" not in rope:  # Each family had keys of its own for its types of layers.
        return None
    keys = {name: rope[name] for name in _NEOX_NAMES if name in rope}
    if config["model_type"].startswith("gpt_neox"):
        # Some of its files have both spellings, and neither may go stale.
        keys = {_NEOX_NAMES[name]: keys[name] for name in keys} | {name: keys[name] for name in keys if name in config}
    if rope["rope_type"] != "default":
        keys["rope_scaling"] = {name: value for name, value in rope.items() if name not in _NEOX_NAMES}
    if rope["rope_type"] == "longrope":
        # Version 4 reads the original length only here, and takes the factor from the two lengths.
        keys[_ORIGINAL] = rope[_ORIGINAL]
        factor = config["max_position_embeddings"] / rope[_ORIGINAL]
        if rope.get("attention_factor") is None and not math.isclose(rope.get("factor") or factor, factor):
            return None
    with contextlib.suppress(ValueError):
        if _hub.config_from({**config, **keys}).rope_parameters == _hub.config_from(config).rope_parameters:
            return keys
    return None
