"""Turns a model other than a decoder into transformers' config and weights."""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_wse.formats._model import Model, absent
from lightning_wse.models import _exchange, _family_keys
from lightning_wse.models._deferred import cast
from lightning_wse.models._description import Description
from lightning_wse.models._hf import _hub
from lightning_wse.models._origin import Origin

_LABELS = ("id2label", "label2id", "num_labels")


def exported(model: Model, dtype: torch.dtype | None) -> tuple[Model, list[str]]:
    """With notices. ``model`` is plain."""
    name, keys, origin = str(model.description.family), model.description.config, model.description.origin
    exchange = _exchange.exchange_for(name=name)
    if exchange is None:
        raise ValueError(f"transformers has no model like {name}. Keep it as a .ckpt or .mdl file.")
    config = _written(name, keys)
    if origin is not None and origin.config["model_type"] == config["model_type"]:
        config = _over_origin(config, name, origin)
    lacking = absent(model)
    # A head's weights are only renamed, so those that merely stood in can be told by how they load.
    stand_ins, weights = (
        {each.load for each in lacking.values()},
        exchange.to_theirs(model.weights | lacking, name, keys),
    )
    left_out = [key for key, each in weights.items() if each.load in stand_ins]
    weights = {key: each for key, each in weights.items() if key not in left_out}
    if left_out and origin is not None and name in (_exchange.read(origin.config) or ()):
        config["architectures"] = origin.config.get("architectures")
    notices = [f"The export lacks {', '.join(left_out)}, as its source does."] * bool(left_out)
    return Model(Description(False, config, origin=origin), cast(weights, dtype) if dtype else weights), notices


def _written(name: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    exchange = _exchange.exchange_for(name=name)
    assert exchange is not None
    return _hub.config_data(_hub.config_from(exchange.write(name, keys)))


def _over_origin(config: dict[str, Any], name: str, origin: Origin) -> dict[str, Any]:
    """The pretrained model's config with our changes, so that what we have no key for stays, such as labels' names."""
    found = _exchange.read(origin.config, name)
    assert found is not None
    unchanged = _written(name, _family_keys.keys_of(_family_keys.skeleton(*found)))
    result = _changed(origin.config, unchanged, config) | {"architectures": config["architectures"]}
    if origin.config.get("architectures") != config["architectures"]:
        result = {key: value for key, value in result.items() if key not in _LABELS}
        result |= {key: config[key] for key in _LABELS if key in config}
    # Our keys may say less than the original did, and then only what we write is sure to mean them.
    return result if _exchange.read(result, name) == _exchange.read(config, name) else config


def _changed(original: Mapping[str, Any], before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    result = {key: value for key, value in original.items() if key in after or key not in before}
    for key, value in after.items():
        if key.endswith("_config") and all(isinstance(each.get(key), Mapping) for each in (original, before, after)):
            result[key] = _changed(original[key], before[key], value)
        elif key not in before or before[key] != value:
            result[key] = value
    return result
