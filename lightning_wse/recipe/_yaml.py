"""Reads a recipe's text to plain data, and writes plain data as a recipe."""

import re
from typing import Any

import fsspec
import yaml

from lightning_wse.recipe._errors import UsageError
from lightning_wse.recipe._limits import MAX_BYTES, check_size, check_structure

# YAML 1.1 takes these for strings unless they have both a point and a signed exponent.
_EXPONENT = re.compile(r"[-+]?(?:\d[\d_]*(?:\.[\d_]*)?|\.\d+)[eE][-+]?\d+$")


class _Loader(yaml.CSafeLoader):
    pass


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789."))
# A folder may be named after a date.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def is_inline(source: str) -> bool:
    """LightningCLI takes a config's text in place of its path."""
    return source.lstrip().startswith("{") or "\n" in source or ": " in source


def read(path: str, repeated: list[str] | None = None) -> dict[str, Any]:
    try:
        with fsspec.open(path, "rb") if "://" in path else open(path, "rb") as file:
            # Not all of it, since the file might be a checkpoint given by mistake.
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"this recipe cannot be read: {error.strerror or error}.") from error
    return load(content, repeated)


def load(content: bytes, repeated: list[str] | None = None) -> dict[str, Any]:
    """No two places in the result are the same object, whatever aliases the text has."""
    try:
        check_size(len(content))
        text = content.decode("utf-8-sig")
        check_structure(text, repeated)
        document: dict[str, Any] = _unshared(yaml.load(text, _Loader))
    except UnicodeDecodeError as error:
        raise UsageError("this cannot be read as UTF-8 text. Save the recipe as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        place = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise UsageError(f"{place}invalid YAML: {error.problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(str(error)) from error
    return document


def load_value(text: str) -> Any:
    """The value of a command-line option."""
    return load(f"value: {text}".encode())["value"]


def load_own(text: str) -> Any:
    """Text that this package or the parser has written."""
    return _unshared(yaml.load(text, _Loader))


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _unshared(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unshared(each) for key, each in value.items()}
    return [_unshared(each) for each in value] if isinstance(value, list) else value
