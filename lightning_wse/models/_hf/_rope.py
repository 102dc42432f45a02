"""transformers' `rope_parameters`, to and from our keys."""

import math
from typing import Any

from lightning_wse.models._config import DecoderConfig
from lightning_wse.models._decoder_layers import rope_of
from lightning_wse.models._keys import Keys

_ORIGINAL = "original_max_position_embeddings"
_SHARED_OPTIONS = {
    "default": (),
    "linear": (),
    "dynamic": (),
    "llama3": (_ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "yarn": (_ORIGINAL, "beta_fast", "beta_slow"),
    "longrope": (_ORIGINAL, "long_factor", "short_factor", "attention_factor"),
}


def read_rope(theirs: Any, head_size: int, *, may_be_partial: bool = False) -> Keys:
    rope, longest = theirs.rope_parameters, theirs.max_position_embeddings
    kind, share = rope["rope_type"], rope.get("partial_rotary_factor", 1.0)
    for name, value, fits in (
        ("rope_type", kind, kind in _SHARED_OPTIONS),
        ("truncate", False, rope.get("truncate", True)),
        ("partial_rotary_factor", share, share == 1 or may_be_partial),
    ):
        if not fits:
            raise ValueError(f"the native decoder cannot express rope_parameters.{name}={value!r}.")
    for name in ("rope_theta", *(["factor"] if kind in ("linear", "dynamic", "llama3") else [])):
        if not isinstance(rope.get(name), int | float):
            raise TypeError(f"rope_parameters.{name} is {rope.get(name)}")
    options = {name: rope[name] for name in _SHARED_OPTIONS[kind] if rope.get(name) is not None}
    factor = 1.0 if kind == "default" else rope.get("factor") or longest / rope[_ORIGINAL]
    if kind == "dynamic":
        # Their limit is where the scaling begins, and ours is where sequences end.
        options[_ORIGINAL], longest = longest, round(longest * factor)
    elif kind == "yarn" and (amplitude := _yarn_amplitude(rope, factor)):
        if factor <= 1 and amplitude != 1:
            raise ValueError("the native decoder cannot express rope_parameters.attention_factor without a factor.")
        options |= {"mscale_a": 0.0, "mscale_b": amplitude}
    elif kind == "longrope":
        options.setdefault("attention_factor", math.sqrt(1 + math.log(max(factor, 1), rope[_ORIGINAL])))
        kind, factor = kind if options["long_factor"] == options["short_factor"] else "dynamic_longrope", 1.0
    return {
        "position_embedding_type": "rotary",
        "max_position_embeddings": longest,
        "rotary_dim": int(head_size * share),
        "rope_theta": float(rope["rope_theta"]),
        "pos_scaling_type": "linear" if kind == "default" else kind,
        "pos_scaling_factor": float(factor),
        "pos_scaling_extra_args": options or None,
    }


def _yarn_amplitude(rope: dict[str, Any], factor: float) -> float | None:
    """None for the usual one."""
    if rope.get("attention_factor") is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        growth = 0.1 * math.log(max(factor, 1))
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return rope.get("attention_factor")


def write_rope(ours: DecoderConfig, *, may_be_partial: bool = False) -> Keys:
    longest = ours.max_position_embeddings
    rope: Keys = {"rope_type": "default", "rope_theta": float(ours.rope_theta)}
    if ours.position_embedding_type != "rotary":
        return {"max_position_embeddings": longest, "rope_parameters": rope}
    if may_be_partial:
        share = (ours.rotary_dim or 0) / ours.head_size
        # transformers rounds the product down.
        exact = int(ours.head_size * share) == ours.rotary_dim
        rope["partial_rotary_factor"] = share if exact else math.nextafter(share, 1)
    kind, factor = ours.pos_scaling_type.lower(), float(ours.pos_scaling_factor)
    given: Keys = {key: value for key, value in (ours.pos_scaling_extra_args or {}).items() if value is not None}
    if kind == "llama3":
        given = {_ORIGINAL: 8192, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | given
    elif kind == "dynamic":
        longest = int(given[_ORIGINAL])
    elif kind == "yarn" and given.keys() & {"mscale_a", "mscale_b"}:
        rope["attention_factor"] = float(rope_of(ours).amplitude)
    elif kind.endswith("longrope"):
        factor, given["attention_factor"] = longest / given[_ORIGINAL], float(rope_of(ours).amplitude)
        if kind == "longrope":
            # transformers chooses by the length of the batch, so it gets no choice.
            given["long_factor"] = given["short_factor"] = given["long_factor" if factor > 1 else "short_factor"]
        kind = "longrope"
    if kind != "linear" or factor != 1:
        rope |= {"rope_type": kind, "factor": factor}
        rope |= {name: given[name] for name in _SHARED_OPTIONS[kind] if name in given}
    if _ORIGINAL in rope:
        rope[_ORIGINAL] = int(rope[_ORIGINAL])
    return {"max_position_embeddings": longest, "rope_parameters": rope}
