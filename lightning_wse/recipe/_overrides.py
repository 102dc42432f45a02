"""Rewrites a phase's overrides, so that LightningCLI's way of merging configs gives what they mean."""

import re
from typing import Any

_CLASS_PATH = re.compile(r"(\w+\.)*_*[A-Z]\w*")


def replacing_classes(override: Any, base: Any) -> Any:
    """``override``, marked so that another class drops the base's arguments. LightningCLI keeps those that fit."""
    if not isinstance(base, dict):
        return override
    if isinstance(override, str) and "class_path" in base and _CLASS_PATH.fullmatch(override):
        override = {"class_path": override}
    if not isinstance(override, dict):
        return override
    if "class_path" in override and "class_path" in base and _differ(override["class_path"], base["class_path"]):
        return {"prior_init_args": "discard", **override}
    return {key: replacing_classes(value, _child(base, str(key))) for key, value in override.items()}


def without_replaced(base: Any, override: Any) -> Any:
    """``base``, without the arguments of the marked classes. Inside another class, the parser forgets the mark."""

    def copy(value: Any) -> Any:  # Not `deepcopy`, under which the uses of one anchor would stay one mapping.
        return {key: copy(each) for key, each in value.items()} if isinstance(value, dict) else value

    def drop(base: Any, override: Any) -> None:
        if isinstance(base, dict) and isinstance(override, dict):
            if override.get("prior_init_args") == "discard":
                base.pop("init_args", None)
            for key, value in override.items():
                drop(_child(base, str(key)), value)

    drop(base := copy(base), override)
    return base


def merging_mappings(override: Any, bases: list[Any], path: str = "") -> Any:
    """``override``, with the keys that a plain mapping has in the last of ``bases``. LightningCLI replaces it whole."""
    bases = [base for base in bases if isinstance(base, dict)]
    if not isinstance(override, dict) or not bases or "prior_init_args" in override:
        return override
    merged = {
        key: merging_mappings(value, [_child(base, str(key)) for base in bases], f"{path}.{key}")
        for key, value in override.items()
    }
    is_argument = path.count(".") > 1 and not path.endswith(".init_args")
    is_class = any("class_path" in each or "init_args" in each for each in (override, *bases))
    return bases[-1] | merged if is_argument and not is_class else merged


def _child(base: Any, key: str) -> Any:
    """`init_args` may be left out on either side, and a key may be a dotted path."""
    for name in key.split("."):
        arguments = base.get("init_args") if isinstance(base, dict) else None
        if isinstance(arguments, dict) and name in arguments:
            base = arguments[name]
        elif isinstance(base, dict) and (name in base or name != "init_args"):
            base = base.get(name)
    return base


def _differ(first: object, second: object) -> bool:
    """A class has several paths within its package, and may be given by its bare name."""
    one, other = str(first).split("."), str(second).split(".")
    return one[-1] != other[-1] or (min(len(one), len(other)) > 1 and one[0] != other[0])
