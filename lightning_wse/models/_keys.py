"""A decoder's config as plain data: `LanguageModel`'s keys, without those that have their default."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from lightning_wse._checks import nearest
from lightning_wse.models._config import DecoderConfig, ParallelConfig
from lightning_wse.models._decoder import Decoder
from lightning_wse.models._deferred import Weights, held_weights
from lightning_wse.models._resolution import resolve

Keys = dict[str, Any]
TABLE = "embedding_layer.word_embeddings.weight"
HEAD = "lm_head.weight"


def given_config(keys: Mapping[str, Any]) -> DecoderConfig:
    own = dict(keys)
    kind = ParallelConfig if own.pop("parallel_blocks", False) else DecoderConfig
    known = [each.name for each in dataclasses.fields(kind) if each.init]
    for key in own:
        if key not in known:
            blocks = "parallel" if kind.parallel else "sequential"
            raise ValueError(f"the {blocks} decoder has no key {key!r}.{nearest(str(key), known)}")
    return kind(**own)


def config_of(keys: Mapping[str, Any]) -> DecoderConfig:
    """Resolved, and without the warnings that whoever builds the model gets."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return resolve(given_config(keys))
        except TypeError as error:
            raise ValueError(f"a key of the decoder has a value of the wrong type ({error}).") from None


def keys_of(config: DecoderConfig) -> Keys:
    keys = _changed(config, ParallelConfig() if config.parallel else DecoderConfig())
    if config.moe is not None:
        keys["moe"] = _changed(config.moe, type(config.moe)())
    # These are what resolving would make of the defaults.
    if config.attention_module == "aiayn_attention":
        keys.pop("extra_attention_params", None)
    if not config.mup and not config.scale_qk_dot_by_d:
        keys.pop("scale_qk_dot_by_d", None)
    return {"parallel_blocks": True, **keys} if config.parallel else keys


def _changed(config: Any, default: Any) -> Keys:
    names = [each.name for each in dataclasses.fields(default) if each.init]
    return {name: getattr(config, name) for name in names if getattr(config, name) != getattr(default, name)}


def skeleton(config: DecoderConfig) -> Decoder:
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Decoder(config)


def expected_weights(config: DecoderConfig) -> Weights:
    """Names, shapes and ties, with no values."""
    return held_weights(skeleton(config).state_dict())


def merged(base: Mapping[str, Any], overrides: Mapping[str, Any], *nested: str) -> Keys:
    """The mappings under the keys ``nested`` merge, and anything else is replaced."""
    both = [key for key in nested if isinstance(base.get(key), Mapping) and isinstance(overrides.get(key), Mapping)]
    return {**base, **overrides, **{key: {**base[key], **overrides[key]} for key in both}}
