"""A user's processor as Model Zoo has them: any class with `create_dataloader`."""

import inspect
import typing
from collections.abc import Mapping
from typing import Any

from lightning_wse._schema import imported, unknown
from lightning_wse.data._base import DataProcessor
from lightning_wse.data._input import DataLoader
from lightning_wse.data._processor import IGNORED

# A constructor whose one argument has such a name takes all the keys together.
_SECTIONS = (["config"], ["params"])


class PlainProcessor(DataProcessor):
    """Holds such a class in the native form of a Model Zoo file. Its loader is read as `lightning_wse.Trainer` does.

    Args:
        processor: The import path of the class.
        keys: For its constructor: as keywords, or together if it has just `config` or `params`.
    """

    def __init__(self, *, processor: str, keys: dict[str, Any] | None = None) -> None:
        self._kind, self._keys = imported(processor, "processor"), keys or {}
        self._without_effect = {}
        if not is_plain(self._kind):
            raise ValueError(f"processor: {processor} is not a class with a method create_dataloader.")
        if (known := _keys_taken(self._kind)) is not None:
            for key in self._keys.keys() - known:
                raise unknown(key, key, sorted(known))
        for name, each in _named(self._kind).items():
            if each.default is each.empty and name not in (*self._keys, _section_name(self._kind)):
                raise ValueError(f"{name}: this key is required.")

    def create_dataloader(self, *, rewind: bool = False) -> Any:
        """The Trainer itself starts each validation at the beginning."""
        loader = DataLoader(self._instance().create_dataloader)
        loader.dataloader  # noqa: B018  Made now, so that its files are checked before work starts.
        return loader

    def _instance(self) -> Any:
        if (name := _section_name(self._kind)) is None:
            return self._kind(**self._keys)
        # A dataclass or a pydantic model, which Model Zoo would fill.
        config = typing.get_type_hints(self._kind.__init__).get(name)
        is_class = isinstance(config, type) and config not in (Any, object) and not issubclass(config, Mapping)
        return self._kind(**{name: config(**self._keys) if is_class else dict(self._keys)})  # type: ignore[misc]

    def _use_seed(self, seed: int) -> None:
        raise ValueError(f"seed: a {self._kind.__name__} takes its order from its own arguments.")


def is_plain(kind: Any) -> bool:
    return isinstance(kind, type) and not issubclass(kind, DataProcessor) and hasattr(kind, "create_dataloader")


def idle_keys(kind: type) -> frozenset[str]:
    """Those that Model Zoo's files give every loader, and that this constructor does not take."""
    return frozenset() if (known := _keys_taken(kind)) is None else IGNORED - known


def _keys_taken(kind: type) -> set[str] | None:
    """None if the constructor takes any."""
    takes_any = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(kind).parameters.values())
    return None if takes_any or _section_name(kind) else set(_named(kind))


def _named(kind: type) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(kind).parameters
    return {name: each for name, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def _section_name(kind: type) -> str | None:
    names = [*_named(kind)]
    return names[0] if names in _SECTIONS else None
