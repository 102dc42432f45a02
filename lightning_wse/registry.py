"""Models and data processors by their Model Zoo names."""

from collections.abc import Mapping

from lightning_wse._schema import imported
from lightning_wse.data import _registry as processors
from lightning_wse.models import _registry as models

__all__ = ["get_data_processor", "get_model"]


def get_data_processor(name: str) -> type:
    """The class, which takes a file's keys as keywords and can be a `DataLoader`'s `input_fn`."""
    return _get("data processor", name, {**processors.PROCESSORS, **processors.OTHERS})


def get_model(name: str) -> type:
    """The class, which takes the keys of a file's `model` as keywords."""
    return _get("model", name, {**models.DECODERS, **models.OTHERS})


def _get(kind: str, name: str, classes: Mapping[str, type | str]) -> type:
    if not isinstance(name, str) or name not in classes:
        raise ValueError(f"this release has no {kind} named {name!r}. It has {', '.join(sorted(classes))}.")
    found = classes[name]
    return imported(found, kind) if isinstance(found, str) else found
