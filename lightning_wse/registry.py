"""Models and data processors by their Model Zoo names."""

from collections.abc import Mapping

from lightning_wse.data._registry import PROCESSORS
from lightning_wse.models._registry import MODELS

__all__ = ["get_data_processor", "get_model"]


def get_data_processor(name: str) -> type:
    """The class, which takes a file's keys as keywords and can be a `DataLoader`'s `input_fn`."""
    return _get("data processor", name, PROCESSORS)


def get_model(name: str) -> type:
    """The class, which takes the keys of a file's `model` as keywords."""
    return _get("model", name, MODELS)


def _get(kind: str, name: str, classes: Mapping[str, type]) -> type:
    if not isinstance(name, str) or name not in classes:
        raise ValueError(f"this release has no {kind} named {name!r}. It has {', '.join(sorted(classes))}.")
    return classes[name]
