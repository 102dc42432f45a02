"""What the parts of a loader remember from one pass to the next."""

from collections.abc import Mapping
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch

from lightning_wse.plugin._position._fingerprint import fingerprint
from lightning_wse.plugin._position._packing import pack, unpack
from lightning_wse.plugin._position._parts import is_a, parts_of

_MOST_ITEMS = 1_000_000
# A worker looks after every batch.
_MOST_ITEMS_IN_A_WORKER = 1000

# Packed values. An integer is only the checksum of one that is too long to keep, or is not plain data.
Changes = dict[str, bytes | int]


class Memory:
    """Epoch counters, and a sampler's own integers and lists, where they have changed since it was first seen.

    A dataset's other attributes are left alone: they may describe open files and caches, which a new process lacks.
    """

    def __init__(self, *, in_worker: bool = False, **roots: object) -> None:
        self._roots = roots
        self._in_worker = in_worker
        self._slots: dict[str, tuple[dict[Any, Any], str]] = {}
        self._initial: Changes = {}
        self._initial = self.changes()

    def _search(self) -> None:
        self._slots = {}
        for path, part in parts_of(**self._roots).items():
            samples = "sampler" in path.rpartition(".")[2]
            for key, value in part.items():
                # What is in shared memory is the main process's to restore.
                if not isinstance(key, str) or (self._in_worker and _is_shared(value)):
                    continue
                if (samples and _may_be_an_order(value)) or ((samples or "epoch" in key) and _is_counter(value)):
                    self._slots[f"{path}.{key}"] = (part, key)

    def _packed(self, value: Any) -> bytes | int:
        try:
            plain = value.value if is_a(value, Synchronized) else value
            return pack(plain, _MOST_ITEMS_IN_A_WORKER if self._in_worker else _MOST_ITEMS)
        except (TypeError, ValueError, RuntimeError):
            if not is_a(value, list):
                return fingerprint(value)
            return fingerprint([fingerprint(each) or id(each) for each in value[:: len(value) // 16 + 1]])

    def changes(self, *, search: bool = True) -> Changes:
        if search:
            self._search()
        now = {name: self._packed(part.get(key)) for name, (part, key) in self._slots.items()}
        return {name: packed for name, packed in now.items() if packed != self._initial.get(name)}

    def restore(self, changes: Mapping[str, bytes | int]) -> None:
        self._search()
        for name, (part, key) in self._slots.items():
            packed, present = changes.get(name, self._initial.get(name)), part[key]
            if not isinstance(packed, bytes) or packed == self._packed(present):
                continue
            value = unpack(packed)
            # In place, where workers may be looking.
            if is_a(present, Synchronized):
                present.value = value
            elif _is_shared(present) and present.shape == np.shape(value):
                present.copy_(torch.as_tensor(value))
            else:
                part[key] = (
                    value.to(present.device) if is_a(present, torch.Tensor) and torch.is_tensor(value) else value
                )


def lost(changes: Mapping[str, bytes | int]) -> list[str]:
    return [name for name, packed in changes.items() if not isinstance(packed, bytes)]


def _is_shared(value: Any) -> bool:
    return is_a(value, Synchronized) or (is_a(value, torch.Tensor) and value.is_shared())


def _is_counter(value: Any) -> bool:
    if is_a(value, np.ndarray, torch.Tensor):
        return _may_be_an_order(value) and value.shape in ((), (1,))
    return type(value) is int or is_a(value, np.integer, Synchronized)


def _may_be_an_order(value: Any) -> bool:
    return is_a(value, list) or (is_a(value, np.ndarray, torch.Tensor) and "int" in str(value.dtype))
