"""Finds the objects that a loader is made of."""

import collections
import types
import weakref
from typing import Any

import lightning.pytorch as pl
import torch

_DEPTH = 6
_MOST_PARTS = 1000
# A longer list holds data. A shorter one may hold transforms, or the datasets of a ConcatDataset.
_LONGEST_SEARCHED = 64
_OUTSIDE = (type, types.ModuleType, torch.Tensor, pl.Trainer, pl.LightningModule, pl.LightningDataModule)


def is_a(value: object, *kinds: type) -> bool:
    """Unlike `isinstance`, it runs none of the code of a lazy object or a proxy."""
    return issubclass(type(value), kinds)


def parts_of(**roots: object) -> dict[str, dict[Any, Any]]:
    """The attributes of each object within reach of ``roots``, by a path that is the same in every process."""
    parts: dict[str, dict[Any, Any]] = {}
    queue: collections.deque[tuple[str, Any, int]] = collections.deque((name, root, 0) for name, root in roots.items())
    seen = set()
    while queue and len(parts) < _MOST_PARTS:
        path, value, depth = queue.popleft()
        attributes = _attributes(value)
        if attributes and id(value) not in seen:
            seen.add(id(value))
            parts[path] = attributes
            if depth < _DEPTH:
                queue.extend(
                    (f"{path}.{key}", each, depth + 1) for key, each in attributes.items() if key != "_iterator"
                )
    return parts


def _attributes(value: Any) -> dict[Any, Any] | None:
    if is_a(value, *_OUTSIDE, *weakref.ProxyTypes):
        return None
    if type(value) in (list, tuple, dict, collections.OrderedDict):
        if len(value) > _LONGEST_SEARCHED:
            return None
        return value if isinstance(value, dict) else dict(enumerate(value))
    attributes = getattr(value, "__dict__", None)
    return attributes if isinstance(attributes, dict) else None
