"""Turns the few other types that checkpoints commonly hold into what a .mdl file can, with notes on how to go back."""

import argparse
import collections
import datetime
import enum
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from lightning_wse.formats._mdl_layout import DTYPES
from lightning_wse.formats._mdl_spec import Keys
from lightning_wse.formats._pickled import MAX_DEPTH
from lightning_wse.streaming._tensors import is_dense, is_plain

Note = tuple[Keys, str, Any]  # Where, what it was, and what else that takes.
# A dataset for each number of a longer list would be slow.
_LONGEST_LIST = 64

_FORWARD: dict[type, Callable[[Any], Any]] = {
    pathlib.PurePath: str,
    torch.device: str,
    torch.dtype: lambda dtype: str(dtype).removeprefix("torch."),
    datetime.timedelta: lambda span: (span.days, span.seconds, span.microseconds),
    argparse.Namespace: vars,
    collections.Counter: dict,
    collections.deque: lambda queue: (list(queue), queue.maxlen),
    complex: lambda number: (number.real, number.imag),
    bytearray: bytes,
    range: lambda numbers: (numbers.start, numbers.stop, numbers.step),
    set: list,
    frozenset: list,
}
_BACK: dict[str, Callable[[Any, Any], Any]] = {
    "PurePath": lambda value, _: pathlib.Path(value),
    "device": lambda value, _: torch.device(value),
    "dtype": lambda value, _: DTYPES[value],
    "timedelta": lambda value, _: datetime.timedelta(*value),
    "Namespace": lambda value, _: argparse.Namespace(**value),
    "Counter": lambda value, _: collections.Counter(value),
    "deque": lambda value, _: collections.deque(*value),
    "complex": lambda value, _: complex(*value),
    "bytearray": lambda value, _: bytearray(memoryview(value)),
    "range": lambda value, _: range(*value),
    "set": lambda value, _: set(value),
    "frozenset": lambda value, _: frozenset(value),
    "pairs": lambda value, _: dict(value),
    "list": lambda value, _: value.tolist(),
    "tuple": lambda value, _: tuple(value.tolist()),
    "order": lambda value, order: value.permute(order).contiguous().permute(np.argsort(order).tolist()),
}


def to_plain(value: Any, notes: list[Note], keys: Keys, *, packed: bool) -> Any:
    """What has no plain form is left as it is, for the writer to refuse. With ``packed``, long lists become arrays."""
    if len(keys) > MAX_DEPTH:
        return value
    if isinstance(value, enum.Enum):
        return to_plain(value.value, notes, keys, packed=packed)
    if isinstance(value, torch.Tensor):
        # A fused optimizer takes its state to be laid out like its parameter. Weights are copied into their own layout.
        if keys[0] != "model" and is_plain(value) and is_dense(value) and not value.is_contiguous():
            notes.append((keys, "order", sorted(range(value.dim()), key=value.stride().__getitem__, reverse=True)))
        return value
    # The format has its own way with a set of tags.
    if isinstance(value, set) and all(type(item) is str for item in value) and not packed:
        return value
    for kind, convert in _FORWARD.items():
        if isinstance(value, kind):
            notes.append((keys, kind.__name__, None))
            return to_plain(convert(value), notes, keys, packed=packed)
    if isinstance(value, Mapping):
        if not all(type(key) in (str, int) for key in value):
            notes.append((keys, "pairs", None))
            return to_plain(list(value.items()), notes, keys, packed=packed)
        items = {key: to_plain(item, notes, (*keys, key), packed=packed) for key, item in value.items()}
        return collections.OrderedDict(items) if isinstance(value, collections.OrderedDict) else items
    if isinstance(value, (list, tuple)):
        kind = list if isinstance(value, list) else tuple
        if packed and len(value) > _LONGEST_LIST and _are_numbers(value):
            notes.append((keys, kind.__name__, None))
            return np.array(value)
        return kind(to_plain(item, notes, (*keys, index), packed=packed) for index, item in enumerate(value))
    return value


def _are_numbers(items: list[Any] | tuple[Any, ...]) -> bool:
    kinds = set(map(type, items))
    return kinds == {float} or (kinds == {int} and max(map(abs, items)) < 2**63)


def from_plain(value: Any, notes: list[Note]) -> Any:
    """Undoes the notes from the last to the first, so each part before what holds it."""
    for keys, kind, detail in reversed(notes):
        value = _changed(value, keys, _BACK[kind], detail)
    return value


def _changed(value: Any, keys: Keys, back: Callable[[Any, Any], Any], detail: Any) -> Any:
    if not keys:
        return back(value, detail)
    editable = list(value) if isinstance(value, tuple) else value
    editable[keys[0]] = _changed(value[keys[0]], keys[1:], back, detail)
    return tuple(editable) if isinstance(value, tuple) else editable
