"""Tells code that imports ``pytorch_lightning`` which line to change.

That package is a second copy of Lightning's classes. Either Trainer turns away the other's objects before a strategy
is consulted, with a message that does not say why, so the checks have to be added to the Trainers themselves.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import lightning.pytorch as pl

from lightning_wse.plugin._accelerator import WSEAccelerator
from lightning_wse.plugin._strategy import WSEStrategy

_PACKAGE = "pytorch_lightning"


def explain_mixed_imports() -> None:
    """Now if the package has been imported, and otherwise when it is. Until then nothing is changed."""
    if sys.modules.get(_PACKAGE) is not None:
        _add_checks(sys.modules[_PACKAGE])
    else:
        sys.meta_path.insert(0, _AfterImport())


class _AfterImport(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _PACKAGE:
            return None
        others = (each for each in sys.meta_path if hasattr(each, "find_spec") and not isinstance(each, _AfterImport))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _PACKAGE:  # A loader may serve other modules too.
                    _add_checks(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _add_checks(other: ModuleType) -> None:
    def their_trainer(trainer: Any, *_: Any, **options: Any) -> None:
        if _asks_for_streaming(options):
            raise _advice("the Trainer")

    def our_trainer(trainer: Any, *_: Any, **options: Any) -> None:
        if _asks_for_streaming(options):
            plugins = options.get("plugins")
            # Callbacks in a list are not checked, because Lightning runs them whatever their class.
            given = [options.get("callbacks"), *(plugins if isinstance(plugins, (list, tuple)) else [plugins])]
            _refuse_theirs([*given, options.get("accelerator")])

    def our_run(trainer: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(trainer.strategy, WSEStrategy):
            _refuse_theirs([*args, *kwargs.values()])

    # A script that has taken the advice may have made the old name an alias of the new package.
    if other.Trainer is not pl.Trainer:
        _check_first(other.Trainer, "__init__", their_trainer)
        _check_first(pl.Trainer, "__init__", our_trainer)
        for name in ("fit", "validate", "test", "predict"):
            _check_first(pl.Trainer, name, our_run)


def _check_first(owner: type, name: str, check: Callable[..., None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def checked(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(owner, name, checked)


def _asks_for_streaming(options: dict[str, Any]) -> bool:
    return any(
        isinstance(value, (WSEStrategy, WSEAccelerator)) or (isinstance(value, str) and value.lower() == "wse")
        for value in (options.get("strategy"), options.get("accelerator"))
    )


def _refuse_theirs(values: Iterable[object]) -> None:
    for value in values:
        packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
        if _PACKAGE in packages and "lightning" not in packages:
            raise _advice(type(value).__name__)


def _advice(what: str) -> TypeError:
    return TypeError(
        f"lightning_wse works with the `lightning` package, but {what} is built on `{_PACKAGE}`, a separate copy of "
        f"the same classes. Change `import {_PACKAGE} as pl` to `import lightning.pytorch as pl`, and "
        f"`from {_PACKAGE}` to `from lightning.pytorch`."
    )
