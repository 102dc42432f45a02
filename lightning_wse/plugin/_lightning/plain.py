"""Keeps a checkpoint readable with `weights_only=True`, whatever types the user's names and settings have."""

import enum
from typing import Any

import numpy as np

# The states of loaders and schedulers go back to their owners as they came. Lightning saves the same objects.
_OWNED = ("state", "edited", "rates")


def plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {plain(key): each if key in _OWNED else plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str):
        return str.__str__(value)
    return next((kind(value) for kind in (bool, int, float) if isinstance(value, kind)), value)
