"""Hands the state of optimizers and schedulers to new ones, whose options stay their own."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_wse.streaming._tensors import map_tensors

# Switching one of these on or off changes which tensors an optimizer expects to find.
_SHAPING_OPTIONS = ("amsgrad", "beta1", "centered", "momentum")
_PLATEAU_STATE = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


class Slot(NamedTuple):
    """State passes between equal slots."""

    name: str
    shape: tuple[int, ...]
    kind: str


def _slots(model: LightningModule, optimizer: Optimizer) -> Iterator[tuple[Slot, Tensor]]:
    names = {id(each): name for name, each in model.named_parameters()}
    for group in optimizer.param_groups:
        kind = [f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"]
        kind += [option for option in _SHAPING_OPTIONS if group.get(option)]
        if isinstance(optimizer, LBFGS):  # Its state spans all the parameters.
            kind.append(str(sum(each.numel() for each in group["params"])))
        for each in group["params"]:
            shape = () if torch.nn.parameter.is_lazy(each) else tuple(each.shape)
            yield Slot(names.get(id(each), ""), shape, " ".join(kind)), each


def describe(model: LightningModule, optimizers: Sequence[Optimizer]) -> list[list[tuple[Any, ...]]]:
    """A checkpoint knows parameters only by their position in an optimizer."""
    return [[tuple(slot) for slot, _ in _slots(model, optimizer)] for optimizer in optimizers]


def trained_slots(model: LightningModule, optimizers: Sequence[Optimizer]) -> set[Slot]:
    return {slot for optimizer in optimizers for slot, each in _slots(model, optimizer) if each.requires_grad}


def by_slot(described: Sequence[Sequence[Any]], saved: Sequence[dict[str, Any]]) -> list[dict[Slot, Any]]:
    """Each saved optimizer's state."""
    found = []
    for slots, optimizer in zip(described, saved, strict=False):
        keys = [key for group in optimizer["param_groups"] for key in group["params"]]
        pairs = zip((Slot(name, tuple(shape), kind) for name, shape, kind in slots), keys, strict=False)
        found.append({slot: optimizer["state"][key] for slot, key in pairs if slot.name and key in optimizer["state"]})
    return found


def look_alike(optimizers: Sequence[Optimizer], saved: Sequence[dict[str, Any]]) -> bool:
    """For a checkpoint that does not describe its optimizers: whether these could have saved it."""

    def form(groups: Sequence[dict[str, Any]]) -> list[Any]:
        return [
            (len(group["params"]), group.keys() - {"initial_lr"}, [bool(group.get(each)) for each in _SHAPING_OPTIONS])
            for group in groups
        ]

    return [form(each.param_groups) for each in optimizers] == [form(each["param_groups"]) for each in saved]


def restore(trainer: Trainer, states: list[dict[Slot, Any]], own: Callable[[Tensor], Tensor]) -> None:
    for index, optimizer in enumerate(trainer.optimizers):
        fresh, carried = optimizer.state_dict(), {}
        keys = [key for group in fresh["param_groups"] for key in group["params"]]
        # Two optimizers may train one parameter, so the one in the same position comes first.
        sources = [*states[index : index + 1], *states]
        for key, (slot, parameter) in zip(keys, _slots(trainer.lightning_module, optimizer), strict=True):
            source = next((each for each in sources if slot in each), None)
            if source is not None and parameter.requires_grad:
                carried[key] = map_tensors(own, source.pop(slot))
        if carried:
            groups = optimizer.param_groups
            optimizer.load_state_dict({**fresh, "state": {**fresh["state"], **carried}})
            optimizer.param_groups = groups  # A scheduler may hold on to them.
    states.clear()


def advance_schedulers(trainer: Trainer, saved: Sequence[dict[str, Any]]) -> None:
    """Each goes to its forerunner's step. Loading that one's state would also bring its settings."""
    for config, state in zip(trainer.lr_scheduler_configs, saved, strict=False):
        scheduler = config.scheduler
        if not isinstance(scheduler, ReduceLROnPlateau):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # That the optimizer has not stepped yet.
                for _ in range(state.get("last_epoch", 0)):
                    scheduler.step()
        elif "best" in state:
            scheduler.load_state_dict({**scheduler.state_dict(), **{key: state[key] for key in _PLATEAU_STATE}})
            for group, rate in zip(scheduler.optimizer.param_groups, state.get("_last_lr", ()), strict=False):
                group["lr"] = rate
