"""A model other than a decoder as plain data: its name in the registry, and its constructor's keys."""

import json
import pkgutil
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lightning_wse.models._registry import OTHERS
from lightning_wse.models._zoo_model import ZooModel

Keys = dict[str, Any]
# Keys that steer training or evaluation, and not what given weights compute.
_OF_TRAINING = re.compile(
    r"dropout_rate|task_dropout|loss|initializ|metrics|freeze|_file$|smoothing|^image_(start|token)_|^dpo\."
)


def name_of(kind: type) -> str | None:
    """Of two names for one class, the first."""
    names = {path: name for name, path in reversed(OTHERS.items())}
    return next(filter(None, (names.get(f"{each.__module__}:{each.__name__}") for each in kind.__mro__)), None)


def class_of(name: str) -> type[ZooModel]:
    if name not in OTHERS:
        raise ValueError(f"this release has no model named {name!r}. Upgrade lightning-wse.")
    return pkgutil.resolve_name(OTHERS[name])


def built(name: str, keys: Mapping[str, Any]) -> ZooModel:
    """For keys that no parser has checked."""
    try:
        return class_of(name)(**keys)
    except TypeError as error:
        problem = str(error).rpartition("__init__() ")[2]
        raise ValueError(f"{name} cannot take these keys: {problem}. See: lightning-wse model info {name}") from None


def skeleton(name: str, keys: Mapping[str, Any]) -> ZooModel:
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return built(name, keys)


def keys_of(model: ZooModel) -> Keys:
    """As they come back from a checkpoint."""
    return json.loads(json.dumps(model._keys(), default=str))


def overridden(keys: Mapping[str, Any], overrides: Mapping[str, Any]) -> Keys:
    """Mappings merge, at any depth."""
    both = [key for key in overrides if isinstance(keys.get(key), Mapping) and isinstance(overrides[key], Mapping)]
    return {**keys, **overrides, **{key: overridden(keys[key], overrides[key]) for key in both}}


def settings(keys: Mapping[str, Any]) -> Keys:
    """By dotted name, those that decide what the weights compute."""
    return {name: value for name, value in _flat(keys, "") if not _OF_TRAINING.search(name)}


def _flat(keys: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in keys.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(f"{prefix}{key}", value)]
