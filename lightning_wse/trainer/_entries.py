"""The weights, optimizer and schedulers as entries of a checkpoint, and the way back into a run that may differ."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_wse.models._dpo import as_weights_of
from lightning_wse.plugin._checkpoint_fit import check_fit
from lightning_wse.plugin._checkpoint_reader import CheckpointError
from lightning_wse.sparsity._sparsifier import checked
from lightning_wse.sparsity._stored import SUFFIX, masks_among, masks_in
from lightning_wse.streaming._optimizer import parameters_of

_PREFIX = "model."
_ADVICE = "Leave `{}` out of LoadCheckpointStates to start afresh."
_WEIGHTS_ADVICE = (
    "Build the model as it was when saved. If it only has more or fewer weights, set disable_strict_checkpoint_loading."
)


def fitting_weights(model: Module, saved: Mapping[str, Any], source: str, *, strict: bool) -> dict[str, Any]:
    """Under the model's names. It raises if they cannot be loaded."""
    own, saved = model.state_dict(), as_weights_of(model, saved)
    spellings = (
        dict(saved),
        {_PREFIX + name: value for name, value in saved.items()},
        {name.removeprefix(_PREFIX): value for name, value in saved.items()},
        # BERT's body has one name in pretraining, and another under a task's head.
        {name.replace("model.bert_encoder.", "model.bert."): value for name, value in saved.items()},
    )
    weights = max(spellings, key=lambda each: len(each.keys() & own.keys()))
    if own and not weights.keys() & own.keys():
        raise CheckpointError.about(
            source, f"it has none of the model's weights: {next(iter(saved), None)!r} against {next(iter(own))!r}."
        )
    for name in masks_among(weights, own):
        del weights[name + SUFFIX]
    check_fit(model, weights, source, strict, _WEIGHTS_ADVICE)
    return weights


def load_weights(model: Module, saved: Mapping[str, Any], source: str, *, strict: bool) -> None:
    own, weights = model.state_dict(), fitting_weights(model, saved, source, strict=strict)
    # A phase that follows another in this process already has these very tensors.
    new = {name: value for name, value in weights.items() if not _is_same(value, own.get(name))}
    result = model.load_state_dict(new, strict=False)
    # Model Zoo saves the first masks before it has applied them, and this run may be dense.
    for name, mask in masks_in({"model": saved}, own).items():
        if name in new:
            own[name].masked_fill_(~checked(mask, name, own[name], f"{source} has").to(own[name].device), 0)
    missing = [name for name in result.missing_keys if name not in weights]
    for names, problem in ((missing, "keep their initial values"), (result.unexpected_keys, "are not in the model")):
        if names:
            warnings.warn(f"Loading {source}: {len(names)} weights, such as {names[0]!r}, {problem}.", stacklevel=2)


def _is_same(saved: Any, own: Any) -> bool:
    return isinstance(saved, Tensor) and isinstance(own, Tensor) and saved.device == own.device and saved.is_set_to(own)


def describe_optimizer(optimizer: Optimizer, model: Module) -> dict[str, Any]:
    """As it was configured. Take this before the first step."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return {
        "class": type(optimizer).__name__,
        "names": [names.get(id(each), f"#{index}") for index, each in enumerate(parameters_of(optimizer))],
        "options": repr([group | {"params": len(group["params"])} for group in optimizer.param_groups]),
    }


def load_optimizer(
    optimizer: Optimizer,
    saved: Mapping[str, Any],
    source: str,
    *,
    now: Mapping[str, Any],
    then: Mapping[str, Any] | None,
    with_options: bool,
) -> None:
    """Each parameter gets its own state. The groups' options stay as configured, unless nothing was changed.

    ``then`` describes the optimizer that was saved. Model Zoo's own checkpoints say nothing, and go by position.
    """
    if then is not None and then["class"] != now["class"]:
        warnings.warn(f"{source} has the state of {then['class']}, so {now['class']} starts afresh.", stacklevel=2)
        return
    if with_options and then == now:
        optimizer.load_state_dict(dict(saved))
        return
    groups, indices = optimizer.state_dict()["param_groups"], _indices(saved["param_groups"])
    if then is None and len(indices) != len(now["names"]):
        problem = f"its optimizer has {len(indices)} parameters and this one {len(now['names'])}."
        raise CheckpointError.about(source, f"{problem} {_ADVICE.format('optimizer')}")
    by_name = dict(zip((then or now)["names"], map(saved["state"].get, indices), strict=True))
    state = {
        index: by_name[name] for index, name in zip(_indices(groups), now["names"], strict=True) if by_name.get(name)
    }
    for index, parameter in enumerate(parameters_of(optimizer)):
        for key, value in state.get(index, {}).items():
            if isinstance(value, Tensor) and value.dim() == parameter.dim() and not _broadcasts(value, parameter):
                problem = f"its optimizer's {key} of {now['names'][index]} has the shape {list(value.shape)}."
                raise CheckpointError.about(source, f"{problem} {_ADVICE.format('optimizer')}")
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _indices(groups: Sequence[Mapping[str, Any]]) -> list[int]:
    return [index for group in groups for index in group["params"]]


def _broadcasts(value: Tensor, parameter: Tensor) -> bool:
    return all(size in (1, whole) for size, whole in zip(value.shape, parameter.shape, strict=True))


def describe_schedulers(schedulers: Sequence[Any]) -> list[list[str]]:
    """Each one's class and settings. Take this before the first step."""
    return [[type(each).__name__, repr(_settings(each))] for each in schedulers]


def _settings(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_settings(each) for each in value]
    if hasattr(value, "last_epoch"):
        # The rest describes the optimizer.
        own = {name: each for name, each in vars(value).items() if not name.startswith(("_", "base_lrs"))}
        return type(value).__name__, {name: _settings(each) for name, each in own.items()}
    return value if isinstance(value, (int, float, str)) else None


def load_schedulers(schedulers: Sequence[Any], saved: Sequence[Any], source: str) -> None:
    if len(saved) != len(schedulers):
        problem = f"it has {len(saved)} schedulers and this run {len(schedulers)}."
        raise CheckpointError.about(source, f"{problem} {_ADVICE.format('schedulers')}")
    for scheduler, state in zip(schedulers, saved, strict=True):
        scheduler.load_state_dict(copy.deepcopy(state))
