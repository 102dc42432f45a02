"""Chooses weights by name."""

import fnmatch
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

GivenFilter = str | list[str] | Callable[[str, Tensor], bool] | None

_LEFT_OUT = ("embed", "norm", "lm_head", "pe_helper", "wte.", "wpe.")


class Filter:
    """A glob, several, or a function. By default the matrices, but not embeddings, norms or the output layer."""

    def __init__(self, owner: str, given: Any) -> None:
        self._owner, self._parts = owner, list(given) if isinstance(given, (list, tuple)) else [given]
        if not (given is None or callable(given) or (given and all(isinstance(each, str) for each in self._parts))):
            raise ValueError(f"{owner}: param_filter={given!r} must be a glob, a list of globs or a function.")

    def select(self, model: nn.Module | Mapping[str, Tensor]) -> dict[str, Tensor]:
        """In the model's order. Each glob has to match something."""
        named: dict[str, Tensor] = dict(model.named_parameters() if isinstance(model, nn.Module) else model)
        modules = [*model.modules()] if isinstance(model, nn.Module) else []
        # Such as the reference of DPO, which pruning would change.
        fixed = {weight for each in modules if getattr(each, "_stays_frozen", False) for weight in each.parameters()}
        named = {name: weight for name, weight in named.items() if weight not in fixed}
        tables = {each.weight for each in modules if isinstance(each, (nn.Embedding, nn.EmbeddingBag))}
        chosen = set()
        for part in self._parts:
            found = {name for name, weight in named.items() if _matches(part, name, weight)}
            if not (found := {name for name in found if part is not None or named[name] not in tables}):
                raise ValueError(
                    f"{self._owner}: param_filter={part!r} matches no parameter. A glob has to match a whole name, "
                    f"such as {next(iter(named), '')!r}."
                )
            chosen |= found
        return {name: weight for name, weight in named.items() if name in chosen}


def _matches(part: Any, name: str, weight: Tensor) -> bool:
    if part is None:
        return weight.dim() > 1 and not any(word in name.lower() for word in _LEFT_OUT)
    return bool(part(name, weight)) if callable(part) else fnmatch.fnmatchcase(name, part)
