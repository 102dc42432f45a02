"""The precision optimization level of the product in hand."""

import contextlib
import fnmatch
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from lightning_wse.wafer._whereabouts import Whereabouts

Level = int | None  # None is float32.
GivenLevels = int | dict[str, int | None]

DEFAULT = 1


class Levels:
    def __init__(self, given: GivenLevels | None) -> None:
        self._rules = dict(given) if isinstance(given, Mapping) else {}
        self.default: Level = DEFAULT if given is None or isinstance(given, Mapping) else given
        for name, level in ({"": self.default} | self._rules).items():
            if not isinstance(name, str) or not (level is None or (type(level) is int and 0 <= level <= 2)):
                raise ValueError(
                    f"precision_opt_level must be 0, 1 or 2, or map globs on module names to one of those or to null, "
                    f"and has {f'{name!r}: ' * bool(name)}{level!r}."
                )
        self._where: Whereabouts[Level] = Whereabouts()

    @property
    def are_default(self) -> bool:
        return self.default == DEFAULT and not self._rules

    def of(self, model: nn.Module) -> dict[nn.Module, Level]:
        """A module has the level of the first glob that matches it, or else that of its parent."""
        modules, levels = dict(model.named_modules()), {"": self.default}
        for glob in self._rules:
            if not fnmatch.filter(modules, glob):
                raise ValueError(
                    f"precision_opt_level: {glob!r} matches no module. A glob has to match a whole name, such as "
                    f"{[*modules][len(modules) // 2]!r}."
                )
        for name in modules:
            own = (level for glob, level in self._rules.items() if fnmatch.fnmatchcase(name, glob))
            levels[name] = next(own, levels[name.rpartition(".")[0]])
        return {module: levels[name] for name, module in modules.items()}

    @contextlib.contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        with self._where.watching(self.of(model)) if self._rules else contextlib.nullcontext():
            yield

    def now(self) -> Level:
        return self._where.now(self.default) if self._rules else self.default
