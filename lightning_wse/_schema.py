"""Fills a dataclass from a section of a file, and finds a class or function that a file names."""

import contextlib
import dataclasses
import importlib
import inspect
import numbers
import os
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, TypeVar

from lightning_wse._attempt import attempt
from lightning_wse._checks import nearest

_T = TypeVar("_T")
_WORDS = {bool: "true or false", int: "an integer", float: "a number", str: "text", dict: "a mapping", list: "a list"}


def unknown(path: str, name: Any, known: Iterable[str], what: str = "key") -> ValueError:
    hint = nearest(str(name), known := list(known)) or f" There are: {', '.join(known)}."
    return ValueError(f"{path}: unknown {what}.{hint}")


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
    for each in dataclasses.fields(typing.cast(Any, kind)):
        if each.name not in values and each.default is each.default_factory is dataclasses.MISSING:
            raise ValueError(f"{path}.{each.name}: this key is required.".lstrip("."))
    with under(path if issubclass(kind, Checked) else ""):
        return kind(**values)


@contextlib.contextmanager
def under(path: str) -> Iterator[None]:
    """For messages that start with a key."""
    try:
        yield
    except ValueError as error:
        error.args = (f"{path}.{error}".lstrip("."),)
        raise


class Checked:
    """A frozen dataclass that checks its fields' types, and takes a mapping for a nested one.

    Its messages start with the name of a field.
    """

    def __post_init__(self) -> None:
        for name, hint in typing.get_type_hints(type(self)).items():
            value = getattr(self, name)
            if value is None and type(None) not in typing.get_args(hint):
                raise ValueError(f"{name}: expected a value, got None.")
            object.__setattr__(self, name, _checked(value, hint, name))


def _checked(value: Any, hint: Any, path: str) -> Any:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    expected: list[str] = []
    for option in typing.get_args(hint) if is_union else [hint]:
        kind, parts = typing.get_origin(option) or option, typing.get_args(option)
        if value is None:
            return None
        if dataclasses.is_dataclass(kind):
            kind = typing.cast(type, kind)
            return value if isinstance(value, kind) else getattr(kind, "_read", partial(filled, kind))(value, path)
        if kind is dict and isinstance(value, Mapping):
            return {str(key): _checked(each, parts[1], f"{path}.{key}") for key, each in value.items()}
        if kind is list and type(value) in (list, tuple):
            if parts[0] is not Any and any(each is None for each in value):
                raise ValueError(f"{path}: the list has an empty item.")
            return [_checked(each, parts[0], path) for each in value]
        if kind is str and isinstance(value, os.PathLike):
            return os.fspath(value)
        if kind in (Any, type(value)) or (kind is Literal and value in parts):
            return value
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if kind in (int, float) and is_number and (kind is float or value % 1 == 0):
            return kind(value)
        expected += map(repr, parts) if kind is Literal else [_WORDS[kind]] if kind in _WORDS else []
    raise ValueError(f"{path}: expected {' or '.join(expected)}, got {value!r:.80}")


def named_keys(kind: type) -> set[str]:
    """Of a constructor, with those that it passes on to a base class."""
    names: set[str] = set()
    for each in (vars(each)["__init__"] for each in kind.__mro__ if "__init__" in vars(each)):
        parameters = inspect.signature(each).parameters
        names |= parameters.keys()
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            break
    return names


def imported(name: str, path: str) -> Any:
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not module:
        raise ValueError(f"{path}: {name!r} is not built in. Name one of your own as module:name.")
    return attempt(f"{path}: cannot import {name}", lambda: getattr(importlib.import_module(module), attribute))
