"""The keys that a class takes in a file, as the recipe's parser finds them in its constructor."""

import dataclasses
import inspect
import json
import re
import types
import typing
from typing import Any, Literal

import docstring_parser


def summary_of(kind: type) -> str:
    parsed = docstring_parser.parse(vars(kind).get("__doc__") or "")
    return " ".join((parsed.description or "").split())


def keys_of(kind: type, prefix: str = "", within: tuple[type, ...] = ()) -> list[dict[str, Any]]:
    """The keys of a nested section follow it, with dotted names."""
    # Nothing public follows `**keys` and gives the types. Imported here, a change to it can stop only `info`.
    from jsonargparse._parameter_resolvers import get_signature_parameters

    found = []
    for each in get_signature_parameters(kind):
        if each.name.startswith("_") or each.kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD):
            continue
        owners = [kind, *([each.parent] if isinstance(each.parent, type) else [])]
        default = _default(each.default, each.name, owners[-1])
        found.append(
            {
                "name": prefix + each.name,
                "type": _spelled(each.annotation),
                "required": default is inspect.Parameter.empty,
                "default": None
                if default is inspect.Parameter.empty
                else json.loads(json.dumps(default, default=_data)),
                "description": " ".join((_description(each.name, owners) or each.doc or "").split()),
            }
        )
        for section in _options(each.annotation):
            if isinstance(section, type) and dataclasses.is_dataclass(section) and section not in within:
                found += keys_of(section, f"{prefix}{each.name}.", (*within, section))
    return found


def _default(given: Any, name: str, owner: type) -> Any:
    """A signature has only a placeholder for what a dataclass makes anew."""
    factory = getattr(getattr(owner, "__dataclass_fields__", {}).get(name), "default_factory", dataclasses.MISSING)
    return given if factory is dataclasses.MISSING else factory()


def _data(value: Any) -> Any:
    return dataclasses.asdict(value) if hasattr(type(value), "__dataclass_fields__") else str(value)


def _description(name: str, owners: list[type]) -> str | None:
    """A subclass describes only the keys that it adds or changes."""
    texts = (vars(each).get("__doc__") or "" for owner in owners for each in owner.__mro__)
    listed = (each for text in texts if f"{name}:" in text for each in docstring_parser.parse(text).params)
    return next((each.description for each in listed if each.arg_name == name), None)


def _options(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _spelled(hint: Any) -> str:
    return " | ".join(dict.fromkeys(map(_spelled_option, _options(hint))))


def _spelled_option(hint: Any) -> str:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return " | ".join(json.dumps(each, default=str) for each in parts)
    if parts and isinstance(origin, type):
        return f"{origin.__name__}[{', '.join(map(_spelled, parts))}]"
    if isinstance(hint, list):  # A callable's arguments.
        return f"[{', '.join(map(_spelled, hint))}]"
    names = {inspect.Parameter.empty: "Any", type(None): "null", ...: "..."}
    return names.get(hint) or getattr(hint, "__name__", None) or re.sub(r"(\w+\.)+", "", str(hint))
