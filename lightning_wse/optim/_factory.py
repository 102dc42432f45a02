"""Splits a model's parameters into Model Zoo's groups, and builds an optimizer on them."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import TypedDict

from torch import nn
from torch.optim import Optimizer

from lightning_wse.optim._adam import Adam
from lightning_wse.optim._base import RATE_FACTOR, TAGS
from lightning_wse.optim._checks import as_names, check_number
from lightning_wse.streaming._optimizer import Group

# RMSNorm is not among them: its weights decay in Model Zoo 2.4.
_NORMS = (
    *(nn.LayerNorm, nn.GroupNorm, nn.SyncBatchNorm),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
_DEFAULT_RATE_GROUPS = {
    "embedding": (["*embedding*weight"], 1.0),
    "decoder_kernel": (["*decoder*dense*weight", "*decoder*linear*weight"], 1.0),
}


class TagRule(TypedDict):
    params: str | list[str]
    tag: str


class OptimizerFactory:
    """Builds an optimizer for a model, with groups by tag, then by decay, then by rate factor.

    Biases and the parameters of torch's layer, batch, instance and group norms are exempt from decay. A model may name
    its own rate groups in a method ``lr_adjustment_groups()``, which returns ``{name: (globs, factor)}``.

    Args:
        optimizer: An optimizer class, or any function from parameter groups to an optimizer.
        params: Tags for schedulers to select, each with the glob or globs of the parameter names that get it.
        adjust_learning_rate: The factor of each named rate group. ``ScalePerParamLR`` applies them.
    """

    def __init__(
        self,
        optimizer: Callable[[Iterable], Optimizer],
        params: list[TagRule] | None = None,
        adjust_learning_rate: dict[str, float] | None = None,
    ) -> None:
        if not callable(optimizer):
            raise ValueError(f"optimizer must be a class or a function of the parameters, not {optimizer!r}.")
        for index, rule in enumerate(params or []):
            if not isinstance(rule, Mapping) or rule.keys() != {"params", "tag"} or not isinstance(rule["tag"], str):
                raise ValueError(f"params[{index}] must be {{params: <glob or globs>, tag: <name>}}, not {rule!r}.")
            as_names(f"params[{index}].params", rule["params"])
        for name, factor in (adjust_learning_rate or {}).items():
            check_number(f"adjust_learning_rate[{name!r}]", factor)
        self.optimizer = optimizer
        self.params = params or []
        self.adjust_learning_rate = adjust_learning_rate or {}

    def __call__(self, model: nn.Module) -> Optimizer:
        trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
        if not trainable:
            raise ValueError(f"{type(model).__name__} has no trainable parameter to give the optimizer.")
        norms = {id(each) for module in model.modules() if isinstance(module, _NORMS) for each in module.parameters()}
        exempt = {name for name, each in trainable.items() if "bias" in name or id(each) in norms}
        # Until the end, a group's "params" are names.
        groups = list(self._by_factor(_by_decay(self._by_tags(list(trainable)), exempt), model))
        optimizer = self.optimizer([each | {"params": [trainable[name] for name in each["params"]]} for each in groups])
        if isinstance(optimizer, Adam):  # In Model Zoo its decay reaches every parameter, and loss curves show it.
            for group in optimizer.param_groups:
                group["weight_decay"] = optimizer.defaults["weight_decay"]
        return optimizer

    def _by_tags(self, names: list[str]) -> Iterator[Group]:
        tags: dict[str, set[str]] = {name: set() for name in names}
        for index, rule in enumerate(self.params):
            matched = [name for name in names if _matches(name, rule["params"])]
            if not matched:
                raise ValueError(
                    f"params[{index}] (tag {rule['tag']!r}): {rule['params']!r} matches no trainable parameter. "
                    f"A glob must match a whole name, such as {names[0]!r} or {names[-1]!r}."
                )
            for name in matched:
                tags[name].add(rule["tag"])
        for own in dict.fromkeys(map(frozenset, tags.values())):
            yield {"params": [name for name in names if tags[name] == own]} | ({TAGS: sorted(own)} if own else {})

    def _by_factor(self, groups: Iterable[Group], model: nn.Module) -> Iterator[Group]:
        defined = getattr(model, "lr_adjustment_groups", dict)() or _DEFAULT_RATE_GROUPS
        given = self.adjust_learning_rate
        if unknown := sorted(given.keys() - defined.keys()):
            message = f"adjust_learning_rate has no effect for {unknown}: the model's groups are {list(defined)}."
            warnings.warn(message, stacklevel=3)
        factors = {name: float(given.get(name, factor)) for name, (_, factor) in defined.items()}
        order = list(dict.fromkeys(factor for factor in factors.values() if factor != 1))
        if not order:
            yield from groups
            return
        # Where groups overlap, a factor that the user gave comes before the model's.
        ranked = [name for name in defined if name in given] + [name for name in defined if factors[name] != 1]
        for group in groups:
            parts: dict[float, list[str]] = {factor: [] for factor in (*order, 1.0)}
            for name in group["params"]:
                parts[next((factors[each] for each in ranked if _matches(name, defined[each][0])), 1.0)].append(name)
            yield from (group | {"params": names, RATE_FACTOR: factor} for factor, names in parts.items() if names)


def _by_decay(groups: Iterable[Group], exempt: set[str]) -> Iterator[Group]:
    """Empty groups are kept, so that they are numbered as in Model Zoo's checkpoints and logs."""
    for group in groups:
        yield group | {"params": [name for name in group["params"] if name not in exempt]}
        yield group | {"params": [name for name in group["params"] if name in exempt], "weight_decay": 0.0}


def _matches(name: str, globs: str | list[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in ([globs] if isinstance(globs, str) else globs))
