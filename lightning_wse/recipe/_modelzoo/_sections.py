"""Reads and edits the mappings of a Model Zoo file. A ``path`` is a dotted key, for messages."""

import re
from collections.abc import Collection
from typing import Any

from jsonargparse import ArgumentError

from lightning_wse._checks import nearest
from lightning_wse.recipe._errors import UsageError, under_key
from lightning_wse.recipe._parser import RecipeParser

Section = dict[str, Any]
_COUNT = re.compile(r"(^|_)(steps|iters|samples|epochs|size|frequency)$")


def section(value: Any, path: str, keys: Collection[str] | None = None) -> Section:
    """A copy to take keys from. A heading with nothing under it is an empty section."""
    if not isinstance(value, dict | None):
        raise UsageError(f"{path}: expected a mapping, got {value!r:.80}")
    for key in value or ():
        if not isinstance(key, str) or (keys is not None and key not in keys):
            raise UsageError(f"{path}{'.' * bool(path)}{key}: unknown key.{nearest(str(key), keys or ())}")
    return {key: _whole(each) if _COUNT.search(key) else each for key, each in (value or {}).items()}


def _whole(value: Any) -> Any:
    """`1e3` is a float to YAML. 1.0 stays one, since `eval_frequency` reads it as the whole fit."""
    return int(value) if isinstance(value, float) and value > 1 and value.is_integer() else value


def required(given: Section, key: str, path: str) -> Any:
    if given.get(key) is None:
        raise UsageError(f"{path}{'.' * bool(path)}{key}: this key is required.")
    return given[key]


def listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def inner(root: Section, path: str, root_path: str) -> Section:
    """The mapping at ``path`` itself, which is made if it is absent."""
    names = path.split(".") if path else []
    for depth, name in enumerate(names, 1):
        root[name] = root = section(root.get(name), ".".join([root_path, *names[:depth]]))
    return root


def put(root: Section, path: str, value: Any, root_path: str = "trainer") -> None:
    parent, _, key = path.rpartition(".")
    inner(root, parent, root_path)[key] = value


def renamed(given: Section, aliases: dict[str, str], path: str) -> Section:
    for old in aliases.keys() & given.keys():
        if given.get(aliases[old], given[old]) != given[old]:
            raise UsageError(f"{path}: {old} is another name for {aliases[old]}, and the two differ. Keep one.")
    return {aliases.get(key, key): value for key, value in given.items()}


def built(kind: type, arguments: Section, path: str) -> Any:
    """For what the native recipe will not hold, and its parser therefore will not check."""
    parser = RecipeParser()
    parser.add_class_arguments(kind, "it")
    try:
        config = parser.parse_object({"it": arguments})
    except ArgumentError as error:
        raise UsageError(str(error).replace("it.", f"{path}.", 1)) from error
    with under_key(path):
        return parser.build(config, "it").it
