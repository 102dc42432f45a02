"""From a `sparsity` section to algorithms, and from those to the weights of a model."""

import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from lightning_wse._checks import nearest
from lightning_wse.sparsity._algorithms import SparsityAlgorithm


def configure(given: Any) -> list[SparsityAlgorithm]:
    """From a share, a mapping, an algorithm, a list of those, or a function that returns any of them."""
    given = given() if callable(given) else given
    items = list(given) if isinstance(given, list | tuple) else [given]
    if not items:
        raise ValueError("sparsity: the list is empty. Leave it out to train densely.")
    try:
        return [_algorithm(each) for each in items]
    except ValueError as error:
        raise ValueError(str(error) if str(error).startswith("sparsity") else f"sparsity: {error}") from None


def _algorithm(item: Any) -> SparsityAlgorithm:
    if isinstance(item, SparsityAlgorithm):
        return item
    keys = dict(item) if isinstance(item, Mapping) else {"sparsity": item}
    kind = _named(keys.pop("algorithm", None) or "static")
    if len(keys.keys() & {"sparsity", "schedule"}) != 1:
        raise ValueError("give the share of zeros once, as `sparsity` or as `schedule`.")
    level = keys.pop("sparsity" if "sparsity" in keys else "schedule")
    known = {name for each in kind.__mro__[:-1] for name in inspect.signature(each).parameters} - {"kwargs"}
    for key in (key for key in keys if key not in known):
        hint = nearest(str(key), known) or f" It takes {', '.join(sorted(known))}."
        raise ValueError(f"{kind.__name__} has no setting {key!r:.80}.{hint}")
    return kind(sparsity=level, **{key: value for key, value in keys.items() if value is not None})


def _descendants(kind: type[SparsityAlgorithm]) -> Iterator[type[SparsityAlgorithm]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


def _named(name: Any) -> type[SparsityAlgorithm]:
    kinds = {each.__name__.lower(): each for each in _descendants(SparsityAlgorithm)}
    del kinds["dynamicsparsityalgorithm"]
    try:
        kind = pkgutil.resolve_name(name) if "." in str(name) else kinds.get(str(name).lower())
    except (ImportError, AttributeError, TypeError) as error:
        raise ValueError(f"algorithm: cannot import {name!r:.80}: {error}") from None
    if not (isinstance(kind, type) and issubclass(kind, SparsityAlgorithm)):
        raise ValueError(f"algorithm={name!r:.80} is unknown. Use one of {', '.join(kinds)}, or a subclass's path.")
    return kind


def assigned(
    algorithms: list[SparsityAlgorithm], model: nn.Module | Mapping[str, Tensor]
) -> dict[str, tuple[Tensor, SparsityAlgorithm]]:
    """By name. The first filter that matches takes a weight."""
    found: dict[str, tuple[Tensor, SparsityAlgorithm]] = {}
    for number, algorithm in enumerate(algorithms, 1):
        own = {name: each for name, each in algorithm._filter.select(model).items() if name not in found}
        if not own:
            raise ValueError(f"sparsity: earlier filters take every weight of item {number}. Put it before them.")
        for name, weight in own.items():
            if nn.parameter.is_lazy(weight) or not weight.dim():
                raise ValueError(f"sparsity: {name} has no shape to mask. Leave it out of param_filter.")
            algorithm._check(name, weight)
            found[name] = weight, algorithm
    return found
