"""Turns Model Zoo's `Name: {arguments}` into LightningCLI's `class_path` and `init_args`."""

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import lightning.pytorch as pl
import torch

from lightning_wse import callbacks, loggers, optim
from lightning_wse._checks import nearest
from lightning_wse.callbacks._flags import Flags
from lightning_wse.recipe._errors import UsageError
from lightning_wse.recipe._modelzoo._sections import Section, listed, renamed, section

_OURS: dict[type, ModuleType] = {
    torch.optim.Optimizer: optim,
    torch.optim.lr_scheduler.LRScheduler: optim,
    pl.Callback: callbacks,
    pl.loggers.Logger: loggers,
}


def spec(class_path: str, arguments: Section) -> Section:
    return {"class_path": class_path} | ({"init_args": arguments} if arguments else {})


def public_path(kind: type) -> str:
    """Through the package that exports it, since a converted file has to outlive our private modules."""
    package = kind.__module__.partition("._")[0]
    exported = getattr(sys.modules.get(package), kind.__name__, None) is kind
    return f"{package if exported else kind.__module__}.{kind.__qualname__}"


def named(item: Any, path: str) -> tuple[str, Any]:
    if not isinstance(item, dict) or len(item) != 1:
        found = (
            f"the keys {', '.join(map(str, item)) or 'of an empty mapping'}" if isinstance(item, dict) else repr(item)
        )
        raise UsageError(f"{path}: expected one class name with its arguments under it, and found {found:.120}.")
    ((name, arguments),) = item.items()
    return str(name), arguments


def find(name: str, base: type) -> type | None:
    """One of ours, or else any subclass that has been imported. Case is ignored."""
    candidates = (*_exported(base), *_subclasses(base))
    return next((kind for kind in candidates if kind.__name__.lower() == name.lower()), None)


def class_path(name: str, base: type, path: str) -> str:
    """A dotted name is a user's class, which the parser imports."""
    if "." in name:
        return name
    if kind := find(name, base):
        return public_path(kind)
    hint = nearest(name, [kind.__name__ for kind in _exported(base)])
    raise UsageError(f"{path}.{name}: unknown class.{hint or ' Name one of your own by its module, as in mine.Name.'}")


def _exported(base: type) -> list[type]:
    members = (getattr(_OURS[base], name) for name in _OURS[base].__all__)
    return [each for each in members if isinstance(each, type) and issubclass(each, base)]


def _subclasses(base: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(base)
    for kind in subclasses:
        yield kind
        yield from _subclasses(kind)


def optimizer(given: Any, path: str, notices: list[str]) -> Section:
    name, arguments = named(given, path)
    kind, path = class_path(name, torch.optim.Optimizer, path), f"{path}.{name}"
    arguments = section(arguments, path)
    grouping: Section = {key: arguments.pop(key) for key in ("params", "adjust_learning_rate") if key in arguments}
    if "." not in name:
        arguments = renamed(arguments, {"learning_rate": "lr"}, path)
    # Shipped files give it to Adam, which always corrects.
    if kind == public_path(optim.Adam) and not arguments.pop("correct_bias", True):
        notices.append("optimizer.Adam.correct_bias")
    return spec(public_path(optim.OptimizerFactory), {"optimizer": spec(kind, arguments), **grouping})


def schedulers(given: Any, path: str) -> list[Section]:
    return [_scheduler(each, path) for each in listed(given)]


def _scheduler(given: Any, path: str) -> Section:
    name, arguments = named(given, path)
    kind, path = class_path(name, torch.optim.lr_scheduler.LRScheduler, path), f"{path}.{name}"
    arguments = section(arguments, path)
    if "schedulers" in arguments:
        arguments["schedulers"] = schedulers(arguments["schedulers"], f"{path}.schedulers")
    if "scheduler" in arguments:
        arguments["scheduler"] = _scheduler(arguments["scheduler"], f"{path}.scheduler")
    return spec(kind, arguments)


def callback_or_logger(name: str, arguments: Any, base: type, path: str) -> Section:
    arguments = section(arguments, f"{path}.{name}")
    # Their keys have dots, which the parser would take for nesting.
    takes_flags = issubclass(find(name, base) or object, Flags)
    return spec(class_path(name, base, path), {"flags": arguments} if takes_flags else arguments)
