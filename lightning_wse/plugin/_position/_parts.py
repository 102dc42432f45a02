"""Finds the objects that a loader is made of, and what they remember from one pass to the next."""

import collections
import contextlib
import json
import types
import weakref
from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch

_DEPTH = 6
_MOST_PARTS = 1000
# A longer list holds data. A shorter one may hold transforms, or the datasets of a ConcatDataset.
_LONGEST_SEARCHED = 64
_LONGEST_REMEMBERED = 1_000_000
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


class Memory:
    """Epoch counters, and a sampler's own integers and lists, where they have changed since it was first seen.

    A dataset's other attributes are left alone: they may describe open files and caches, which a new process lacks.
    """

    def __init__(self, **roots: object) -> None:
        self._roots = roots
        self._slots: dict[str, tuple[dict[Any, Any], str]] = {}
        self._initial: dict[str, str] = {}
        self._initial = self.changes()

    def _search(self) -> None:
        self._slots = {}
        for path, part in parts_of(**self._roots).items():
            samples = "sampler" in path.rpartition(".")[2]
            for key, value in part.items():
                if not isinstance(key, str):
                    continue
                counter = type(value) is int and (samples or "epoch" in key)
                order = samples and _may_be_an_order(value)
                if counter or order:
                    self._slots[f"{path}.{key}"] = (part, key)

    def changes(self, *, search: bool = True) -> dict[str, str]:
        if search:
            self._search()
        now = {name: _text(part.get(key)) for name, (part, key) in self._slots.items()}
        return {name: text for name, text in now.items() if text and text != self._initial.get(name)}

    def restore(self, changes: Mapping[str, str]) -> None:
        self._search()
        for name, (part, key) in self._slots.items():
            text, present = changes.get(name, self._initial.get(name)), part[key]
            if text and text != _text(present):
                value = json.loads(text)
                if isinstance(present, torch.Tensor):
                    value = present.new_tensor(value)
                part[key] = np.array(value, present.dtype) if isinstance(present, np.ndarray) else value


def _may_be_an_order(value: Any) -> bool:
    return is_a(value, list) or (is_a(value, np.ndarray, torch.Tensor) and "int" in str(value.dtype))


def _text(value: Any) -> str | None:
    """None for what is too long to keep in every checkpoint, or is not plain data."""
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        if isinstance(value, int) or len(value) <= _LONGEST_REMEMBERED:
            return json.dumps(value if isinstance(value, (int, list)) else value.tolist())
    return None
