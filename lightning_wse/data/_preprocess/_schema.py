"""Fills a dataclass from a section of a file, and finds a class or function that a file names."""

import dataclasses
import difflib
import importlib
import types
import typing
from collections.abc import Iterable
from typing import Any, Literal, TypeVar

from lightning_wse.data._preprocess._errors import attempt

_T = TypeVar("_T")
_WORDS = {bool: "true or false", int: "an integer", float: "a number", str: "text", dict: "a mapping", list: "a list"}


def unknown(path: str, name: Any, known: Iterable[str], what: str = "key") -> ValueError:
    near = difflib.get_close_matches(str(name), known := list(known), 1)
    hint = f"Did you mean {near[0]!r}?" if near else f"There are: {', '.join(known)}."
    return ValueError(f"{path}: unknown {what}. {hint}")


def filled(kind: type[_T], given: Any, path: str) -> _T:
    """A null leaves the default, unless the field can be None."""
    if not isinstance(given, dict | None):
        raise ValueError(f"{path}: expected a mapping, got {given!r:.80}")
    hints, values = typing.get_type_hints(kind), {}
    for key, value in (given or {}).items():
        if key not in hints:
            raise unknown(f"{path}.{key}".lstrip("."), key, hints)
        if value is not None or type(None) in typing.get_args(hints[key]):
            values[key] = _checked(value, hints[key], f"{path}.{key}".lstrip("."))
    return kind(**values)


def _checked(value: Any, hint: Any, path: str) -> Any:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    expected: list[str] = []
    for option in typing.get_args(hint) if is_union else [hint]:
        kind, parts = typing.get_origin(option) or option, typing.get_args(option)
        if value is None:
            return None
        if dataclasses.is_dataclass(kind):
            return filled(typing.cast(type, kind), value, path)
        if kind is dict and type(value) is dict:
            return {str(key): _checked(each, parts[1], f"{path}.{key}") for key, each in value.items()}
        if kind is list and type(value) is list:
            return [_checked(each, parts[0], path) for each in value]
        if kind in (Any, type(value)) or (kind is Literal and value in parts):
            return value
        if kind in (int, float) and type(value) in (int, float) and (kind is float or value % 1 == 0):
            return kind(value)
        expected += map(repr, parts) if kind is Literal else [_WORDS[kind]] if kind in _WORDS else []
    raise ValueError(f"{path}: expected {' or '.join(expected)}, got {value!r:.80}")


def imported(name: str, path: str) -> Any:
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not module:
        raise ValueError(f"{path}: {name!r} is not built in. Name one of your own as module:name.")
    return attempt(f"{path}: cannot import {name}", lambda: getattr(importlib.import_module(module), attribute))
