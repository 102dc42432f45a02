"""A user's processor as Model Zoo has them: any class with `create_dataloader`."""

import inspect
import typing
from collections.abc import Mapping
from typing import Any

from lightning_wse._schema import imported, unknown
from lightning_wse.data._base import DataProcessor
from lightning_wse.data._input import DataLoader
from lightning_wse.data._processor import IGNORED


class PlainProcessor(DataProcessor):
    """Holds such a class in the native form of a Model Zoo file. Its loader is read as `lightning_wse.Trainer` does.

    Args:
        processor: The import path of the class.
        keys: For its constructor: as keywords, or together if it has just `config` or `params`.
    """

    def __init__(self, *, processor: str, keys: dict[str, Any] | None = None) -> None:
        self._kind, self._keys = imported(processor, "processor"), keys or {}
        self._without_effect = {}
        if not isinstance(self._kind, type) or not hasattr(self._kind, "create_dataloader"):
            raise ValueError(f"processor: {processor} is not a class with a method create_dataloader.")
        taker = _config_class(self._kind) or self._kind
        if (known := _keys_taken(taker)) is not None:
            for key in self._keys.keys() - known:
                raise unknown(key, key, sorted(known))
        for name, each in _named(taker).items():
            if each.default is each.empty and name not in (*self._keys, section_name(taker)):
                raise ValueError(f"{name}: this key is required.")

    def create_dataloader(self, *, rewind: bool = False) -> Any:
        """The Trainer itself starts each validation at the beginning."""
        loader = DataLoader(self._instance().create_dataloader)
        loader.dataloader  # noqa: B018  Made now, so that its files are checked before work starts.
        return loader

    def _instance(self) -> Any:
        if (name := section_name(self._kind)) is None:
            return self._kind(**self._keys)
        return self._kind(**{name: (_config_class(self._kind) or dict)(**self._keys)})

    def _use_seed(self, seed: int) -> None:
        raise ValueError(f"seed: a {self._kind.__name__} takes its order from its own arguments.")


def idle_keys(kind: type) -> frozenset[str]:
    """Those that Model Zoo's files give every loader, and that this constructor does not take."""
    return frozenset() if (known := _keys_taken(_config_class(kind) or kind)) is None else IGNORED - known


def _keys_taken(kind: type) -> set[str] | None:
    """None if the constructor takes any."""
    takes_any = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(kind).parameters.values())
    return None if takes_any or section_name(kind) else set(_named(kind))


def _named(kind: type) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(kind).parameters
    return {name: each for name, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def _config_class(kind: Any) -> type | None:
    """The dataclass or pydantic model that the keys fill, if the constructor names one."""
    hint = (name := section_name(kind)) and typing.get_type_hints(kind.__init__).get(name)
    return hint if isinstance(hint, type) and hint not in (Any, object) and not issubclass(hint, Mapping) else None


def section_name(kind: type) -> str | None:
    """Of the one argument that takes all of a file's keys, as Model Zoo's classes have it."""
    names = [*_named(kind)]
    return names[0] if names in (["config"], ["params"]) else None
