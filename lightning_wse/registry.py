"""Models and data processors by name: Model Zoo's, those of installed packages, and any class by its import path."""

import dataclasses
import functools
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from typing import Any, NamedTuple

from torch.nn import Module

from lightning_wse._attempt import attempt
from lightning_wse._schema import unknown
from lightning_wse.data import _registry as processors
from lightning_wse.models import _registry as models

__all__ = ["get_data_processor", "get_model"]


def get_data_processor(name: str) -> type:
    """The class, which takes a file's keys as keywords and can be a `DataLoader`'s `input_fn`.

    Args:
        name: A built-in name, an entry point of the group `lightning_wse.data_processors`, or an import path.
    """
    return _PROCESSORS.get(name)


def get_model(name: str) -> type:
    """The class, which takes the keys of a file's `model` as keywords.

    Args:
        name: A built-in name, an entry point of the group `lightning_wse.models`, or an import path.
    """
    return _MODELS.get(name)


class _Entry(NamedTuple):
    name: str
    path: str  # module:Class
    package: str | None  # None for one of ours.


@dataclasses.dataclass(frozen=True)
class _Registry:
    what: str
    group: str
    fits: Callable[[type], bool]
    demand: str
    own: Mapping[str, type | str]

    def entries(self) -> Iterator[_Entry]:
        """None of them is imported."""
        for name, each in self.own.items():
            yield _Entry(name, each if isinstance(each, str) else f"{each.__module__}:{each.__name__}", None)
        for point in _entry_points(tuple(sys.path)).select(group=self.group):
            yield _Entry(point.name, point.value, (point.dist and point.dist.name) or "an unnamed package")

    def find(self, name: Any) -> _Entry | None:
        """None for an import path."""
        found = {each.path: each for each in reversed([*self.entries()]) if each.name == name}
        if len(found) > 1:
            owners = " and ".join(f"{each.package or 'lightning-wse'} ({path})" for path, each in sorted(found.items()))
            raise ValueError(
                f"the {self.what} name {name!r} is taken by {owners}. Write the import path of the one that you mean, "
                "or rename the entry point."
            )
        if not found and not (isinstance(name, str) and {".", ":"} & {*name}):
            hint = str(unknown("", name, sorted({each.name for each in self.entries()}))).partition(". ")[2]
            raise ValueError(
                f"this release has no {self.what} named {name!r}. {hint} Name a class of your own by its import path, "
                f"or give it an entry point in the group {self.group}."
            )
        return next(iter(found.values()), None)

    def get(self, name: Any) -> type:
        entry = self.find(name)
        if entry is None:
            place, found = name, _by_path(name)
        elif entry.package is None:
            return pkgutil.resolve_name(entry.path)
        else:
            place = f"the entry point `{name} = {entry.path}` of {entry.package}"
            point = metadata.EntryPoint(name, entry.path, self.group)
            found = attempt(f"{place} is broken. Repair or reinstall that package", point.load)
        if not (isinstance(found, type) and self.fits(found)):
            raise ValueError(f"{place} is {found!r:.80}, and a {self.what} must be {self.demand}.")
        return found


@functools.lru_cache(maxsize=1)
def _entry_points(search_path: tuple[str, ...]) -> Any:
    """Kept while the search path stays the same, since finding them opens a file of every installed package."""
    return attempt("the entry_points.txt of an installed package cannot be read", metadata.entry_points)


def _by_path(path: str) -> Any:
    """An error inside the user's module keeps its traceback."""
    module, _, name = path.rpartition(":" if ":" in path else ".")
    if not all(each.isidentifier() for each in (*module.split("."), name)):
        raise ValueError(f"{path!r} is not an import path. Write it like my_project.models.Name.")
    try:
        __import__(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
    if module not in sys.modules:
        raise ValueError(f"{path}: there is no module {module}. Install it, or run from the folder that holds it.")
    if not hasattr(sys.modules[module], name):
        raise unknown(path, name, [each for each in dir(sys.modules[module]) if each[0].isupper()], "class")
    return getattr(sys.modules[module], name)


_MODELS = _Registry(
    "model",
    "lightning_wse.models",
    lambda kind: issubclass(kind, Module),
    "a subclass of torch.nn.Module",
    {**models.DECODERS, **models.OTHERS},
)
_PROCESSORS = _Registry(
    "data processor",
    "lightning_wse.data_processors",
    lambda kind: hasattr(kind, "create_dataloader"),
    "a subclass of lightning_wse.data.DataProcessor, or a class with a method create_dataloader",
    {**processors.PROCESSORS, **processors.OTHERS},
)
