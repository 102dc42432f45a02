"""How many parameters each phase has, and what it keeps in MemoryX."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_wse.callbacks._jobs import densities_of
from lightning_wse.plugin._strategy import copied_bytes
from lightning_wse.recipe._outline import Outline
from lightning_wse.streaming._footprint import Footprint, compact_densities, state_bytes
from lightning_wse.streaming._pattern import mask_bytes
from lightning_wse.streaming._sizes import format_size
from lightning_wse.streaming._tensors import tensors_in

_PARTS = ("weights", "gradients", "optimizer_state", "masks")


def plan_of(outline: Outline) -> dict[str, Any]:
    phase, dtype = outline.phase, outline.phase.builder.true_dtype
    parameters = [each for each in outline.model.parameters() if not torch.nn.parameter.is_lazy(each)]
    optimizers = outline.optimizers if outline.command == "fit" else []
    trainable = {id(each): each for each in parameters if each.requires_grad and optimizers != []}

    def converted(nbytes: int, parameter: Tensor) -> int:
        return nbytes * dtype.itemsize // parameter.itemsize if dtype and parameter.is_floating_point() else nbytes

    def live(nbytes: int, parameter: Tensor) -> int:
        return round(nbytes * (sparse.get(parameter) or 1))

    # Meta storages have no addresses, but each is still one object.
    storages = {each.untyped_storage(): each for each in parameters if each.layout is torch.strided}
    if optimizers is None:
        phase.notify("optimizer: it cannot be made without the data, so its state is taken to be AdamW's.")
        states = [(2 * each.nbytes, each) for each in trainable.values()]
    else:
        states = [
            (_made(optimizer.state.get(each)) or (id(each) in trainable and state_bytes(optimizer, group, each)), each)
            for optimizer in optimizers
            for group in optimizer.param_groups
            for each in group["params"]
        ]
    sparse = _sparse_weights(outline, optimizers or [])
    parts = {
        "weights": sum(converted(storage.nbytes(), each) for storage, each in storages.items()),
        "gradients": ranks_on_node(outline)
        * sum(converted(live(each.nbytes, each), each) for each in trainable.values()),
        "optimizer_state": sum(converted(live(nbytes, each), each) for nbytes, each in states)
        + ranks_on_node(outline) * copied_bytes(outline.callbacks if trainable else (), outline.trained),
        "masks": ranks_on_node(outline) * sum(mask_bytes(*each) for each in sparse.items()),
    }
    return {
        "name": phase.own.get("name"),
        "command": outline.command,
        "parameters": sum(each.numel() for each in parameters),
        "trainable_parameters": sum(each.numel() for each in trainable.values()),
        "memoryx_bytes": sum(parts.values()),
        "memoryx_parts": parts,
    }


def _sparse_weights(outline: Outline, optimizers: Sequence[Optimizer]) -> dict[Tensor, float | None]:
    """Each one's greatest density, or None if it is only masked."""
    model, loop = outline.trained, outline.owner.loop if outline.owner else outline.trainer
    found = densities_of(model, outline.callbacks, max(getattr(loop, "max_steps", None) or 0, 0))
    greatest = {model.get_parameter(name): density for name, (_, density) in found.items()}
    compact = compact_densities({id(each): density for each, density in greatest.items()}, optimizers)
    return {each: compact.get(id(each)) for each in greatest}


def footprint_of(plan: dict[str, Any]) -> Footprint:
    return Footprint(plan["parameters"], **plan["memoryx_parts"])


def _made(state: Any) -> int:
    """What an optimizer's constructor has made for one parameter."""
    return sum(each.nbytes for each in tensors_in(state) if each.dim())


def ranks_on_node(outline: Outline) -> int:
    trainer = outline.phase.builder.config.trainer
    if isinstance(trainer.devices, list):
        return len(trainer.devices)
    if str(trainer.devices) in ("auto", "-1"):
        return 1 if trainer.accelerator == "cpu" else max(torch.cuda.device_count(), 1)
    return int(trainer.devices) if str(trainer.devices).isdecimal() else len(trainer.devices.strip(",").split(","))


def as_table(plans: list[dict[str, Any]]) -> str:
    rows = [
        ["Phase", "Command", "Parameters", "Trainable", "Weights", "Gradients", "Optimizer state", "Masks", "MemoryX"]
    ]
    for number, plan in enumerate(plans, 1):
        counts = [f"{plan[key]:,}" for key in ("parameters", "trainable_parameters")]
        sizes = [*(plan["memoryx_parts"][part] for part in _PARTS), plan["memoryx_bytes"]]
        rows.append([f"{number} {plan['name'] or ''}", plan["command"], *counts, *map(format_size, sizes)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{'<' if at < 2 else '>'}{widths[at]}}" for at, cell in enumerate(row)) for row in rows
    )
