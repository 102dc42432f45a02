"""Gives a LightningModule the optimizer, the schedule and the clipping of an `OptimizerConfig`."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import AdamW, Optimizer

from lightning_wse.callbacks._norms import clip_exactly
from lightning_wse.callbacks._stepping import check_sees_tensors, check_unscaled
from lightning_wse.models import LanguageModel
from lightning_wse.optim import WarmupDecayLR
from lightning_wse.optim._base import RATE_FACTOR
from lightning_wse.optim._build import build_schedulers
from lightning_wse.optim._groups import rate_factors
from lightning_wse.streaming._optimizer import Group

if TYPE_CHECKING:
    from lightning_wse.simple_train._optimizers import OptimizerConfig

_NAMES = "param_names"


def attach(config: "OptimizerConfig", module: LightningModule) -> None:
    if not module.automatic_optimization:
        raise ValueError(
            f"a {type(module).__name__} steps its own optimizers, so an optimizer config cannot replace them."
        )
    if isinstance(module, LanguageModel) and (module._make_scheduler or not _is_default(module._make_optimizer)):
        raise ValueError("the model's `optimizer` and `lr_scheduler` would be ignored. Leave them out.")
    if type(module).configure_optimizers not in (
        LightningModule.configure_optimizers,
        LanguageModel.configure_optimizers,
    ):
        rank_zero_warn(f"The configured optimizer replaces `{type(module).__name__}.configure_optimizers`.")
    vars(module)["configure_optimizers"] = partial(_configure, config, module)
    vars(module)["configure_gradient_clipping"] = partial(_clip, config.max_grad_norm, module)


def _is_default(factory: Any) -> bool:
    """A recipe's parser turns the class into a partial, with every default spelled out."""
    defaults = {name: each.default for name, each in inspect.signature(AdamW).parameters.items()}
    is_spelled_out = isinstance(factory, partial) and AdamW in factory.args
    return factory is AdamW or (
        is_spelled_out and all(defaults[name] == each for name, each in factory.keywords.items())
    )


def _configure(config: "OptimizerConfig", module: LightningModule) -> dict[str, Any]:
    trainer = module.trainer
    if trainer.gradient_clip_val:
        raise ValueError(
            "gradient_clip_val would be ignored, since the optimizer's config clips. Set its max_grad_norm."
        )
    steps = trainer.max_steps if trainer.max_steps > 0 else trainer.estimated_stepping_batches
    if not 0 < steps < float("inf"):
        raise ValueError("the learning-rate schedule needs the length of the run. Set the Trainer's max_steps.")
    kind, arguments = config._optimizer()
    groups = list(_named_groups(config, module))
    optimizer = kind(groups, **arguments)
    if config.max_grad_norm:
        check_sees_tensors("max_grad_norm", trainer)
        check_unscaled("max_grad_norm", trainer, optimizer)
    configured = {
        *arguments,
        *inspect.signature(kind).parameters,
        "params",
        _NAMES,
        "weight_decay",
        "use_muon",
        RATE_FACTOR,
    }
    names = [name for name, _ in module.named_parameters()]
    vars(optimizer)["load_state_dict"] = partial(_load, optimizer, optimizer.load_state_dict, configured, names)
    [scheduler] = build_schedulers(optimizer, WarmupDecayLR(optimizer, **config._schedule(int(steps))))
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _named_groups(config: "OptimizerConfig", module: LightningModule) -> Iterator[Group]:
    """Split again by the factors of muP."""
    names = {each: name for name, each in module.named_parameters()}
    factors = rate_factors(module)
    for group in config._groups(module):
        parts: dict[float, list[Any]] = {}
        for each in group["params"]:
            parts.setdefault(factors.get(each, 1.0), []).append(each)
        for factor, members in parts.items():
            own = {_NAMES: [names[each] for each in members], RATE_FACTOR: factor * group.get(RATE_FACTOR, 1)}
            yield group | {"params": members, **own}


def _load(
    optimizer: Optimizer, load: Callable[[dict], None], configured: set[str], names: list[str], saved: dict[str, Any]
) -> None:
    """State finds its parameter by name, and the options stay as they are configured now, as in Levanter."""
    own, theirs = optimizer.state_dict()["param_groups"], saved["param_groups"]
    if len(theirs) == 1 and _NAMES not in theirs[0] and len(theirs[0]["params"]) == len(names):
        theirs = [theirs[0] | {_NAMES: names}]  # Made from `module.parameters()`.
    if not all(_NAMES in each for each in theirs):
        raise ValueError("its groups do not name their parameters")
    keys = {name: key for group in theirs for name, key in zip(group[_NAMES], group["params"], strict=True)}
    pairs = (pair for group in own for pair in zip(group[_NAMES], group["params"], strict=True))
    state = {key: saved["state"][keys[name]] for name, key in pairs if keys.get(name) in saved["state"]}
    if [each[_NAMES] for each in own] == [list(each[_NAMES]) for each in theirs]:
        # Some optimizers keep counters in their groups.
        own = [a | {key: b[key] for key in b.keys() - configured} for a, b in zip(own, theirs, strict=True)]
    load({**saved, "state": state, "param_groups": own})


def _clip(max_norm: float | None, module: LightningModule, optimizer: Optimizer, *_: Any, **__: Any) -> None:
    if max_norm:
        clip_exactly(module.trainer, optimizer, max_norm)
