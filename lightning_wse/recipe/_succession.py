"""Checks that each phase can follow the one before, and tells what a change of model does to the weights."""

from collections.abc import Sequence

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from lightning_wse.models._description import Description, describe
from lightning_wse.models._drift import drift
from lightning_wse.recipe._errors import UsageError
from lightning_wse.recipe._messages import first_few
from lightning_wse.recipe._outline import Outline
from lightning_wse.recipe._phase import Phase


def check_together(outlines: Sequence[Outline], *, on_this_machine: bool) -> None:
    """What no phase can tell alone."""
    first, trained = outlines[0], None
    for each in outlines:
        phase = each.phase
        with phase.placing_errors():
            if phase.keeps_own_checkpoints != first.phase.keeps_own_checkpoints:
                raise UsageError("model: a Model Zoo model and another kind cannot be phases of one recipe.")
            if on_this_machine and len(outlines) > 1:
                _check_backend(each.trainer, first.trainer)
            follows = trained is not None and "model" in phase.carry and "ckpt_path" not in phase.own
            if trained and follows and each.is_complete and trained.is_complete and not phase.keeps_own_checkpoints:
                # Such as the same model inside a LoRA wrapper, which renames every weight.
                relies = type(each.model) is type(trained.model) and not all(
                    weight.requires_grad for weight in each.model.parameters()
                )
                compare_weights(phase, trained.shapes, each.shapes, trained.phase.label, needs_some=relies)
            if trained and phase.carries_last_weights and not phase.keeps_own_checkpoints:
                compare_settings(phase, describe(trained.model), each.model, trained.phase.label)
            if trained and "global_step" in phase.carry and phase.command == "fit" and "ckpt_path" not in phase.own:
                _check_steps_left(each, trained)
        trained = each if phase.command == "fit" else trained


def _check_steps_left(now: Outline, before: Outline) -> None:
    if 0 <= now.trainer.max_steps <= before.trainer.max_steps:
        now.phase.notify(
            f"trainer.max_steps: it is {now.trainer.max_steps}, and the carried global_step may already be "
            f"{before.trainer.max_steps}, so this phase may train nothing. Count from the start of the run."
        )


def _check_backend(trainer: Trainer, first: Trainer) -> None:
    strategy = trainer.strategy
    spawns = getattr(strategy, "_start_method", "popen") != "popen"
    if spawns or not (isinstance(strategy, SingleDeviceStrategy) or type(strategy) is DDPStrategy):
        raise UsageError(
            f"trainer.strategy: this {type(strategy).__name__} cannot hand its weights to the next phase. "
            "Use wse, ddp or a single device."
        )
    if (trainer.num_devices, trainer.num_nodes) != (first.num_devices, first.num_nodes):
        raise UsageError(
            f"trainer.devices: phases share their processes, so each needs the first one's {first.num_devices} "
            f"devices on {first.num_nodes} nodes, and this has {trainer.num_devices} on {trainer.num_nodes}."
        )


def compare_settings(phase: Phase, before: Description | None, now: torch.nn.Module, source: str) -> None:
    if notice := drift(before, now, source):
        phase.notify(f"model: {notice}")


def compare_weights(
    phase: Phase, before: dict[str, torch.Size], now: dict[str, torch.Size], source: str, *, needs_some: bool = False
) -> None:
    reshaped = [name for name in now if before.get(name, now[name]) != now[name]]
    new, dropped = [name for name in now if name not in before], [name for name in before if name not in now]
    if (
        now
        and len(reshaped) + len(new) == len(now)
        and (needs_some or "carry" in phase.own or "ckpt_path" in phase.own)
    ):
        raise UsageError(
            f"carry: no weight of {source} has the name and shape of one here. They are like "
            f"{first_few(list(before))}, and these like {first_few(list(now))}. "
            "To start afresh, leave `model` out of `carry`."
        )
    changes = {
        "new, and start afresh": new,
        "of another shape, and start afresh": reshaped,
        "gone, and are dropped": dropped,
    }
    notes = [f"{len(names)} {what} ({first_few(names)})" for what, names in changes.items() if names]
    if notes:
        phase.notify(f"model: against {source}, there are tensors that are: {'; '.join(notes)}.")
