"""Builds every phase without its weights, so that a mistake in the last one costs seconds."""

import contextlib
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim import Optimizer

from lightning_wse import WSEStrategy
from lightning_wse.callbacks import Callback
from lightning_wse.data._data_module import SPLIT_OF_STAGE
from lightning_wse.plugin._lightning import phases as loops
from lightning_wse.recipe._builder import quietly
from lightning_wse.recipe._errors import UsageError, under_key
from lightning_wse.recipe._freezing import freeze, unmatched
from lightning_wse.recipe._hollow import Hollowing, is_about_meta
from lightning_wse.recipe._outline import Outline
from lightning_wse.recipe._phase import Phase

# What a machine without the recipe's devices can still build.
_ANY_MACHINE: dict[str, Any] = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto", "plugins": None}


class _Unstarted(Trainer):
    @property
    def estimated_stepping_batches(self) -> int:
        """Schedules ask for this, and the real answer needs the data."""
        return self.max_steps if self.max_steps > 0 else 1_000_000


def outline(phase: Phase, command: str | None, *, with_data: bool = True) -> Outline:
    """With no ``command`` nothing is going to run, so neither the data nor the devices need be here."""
    builder = phase.builder
    with phase.placing_errors(), quietly(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The real objects repeat them.
        builder.seed()
        if command is None:
            _check_strategy(phase)
        trainer = builder.build_trainer(kind=_Unstarted, **(_ANY_MACHINE if command is None else {}))
        data = None
        # A user's constructor may read the whole data set.
        if (
            with_data
            or builder.config.batches
            or str(builder.config.get("data.class_path")).startswith("lightning_wse.")
        ):
            with contextlib.suppress(*([OSError] if command is None else [])):
                data = builder.build_data()
        model, optimizers = _without_weights(phase, command, trainer, data)
        if not phase.keeps_own_checkpoints:
            loops.verify(trainer)
            _check_loader(phase, model, data)
            for each in (data, *trainer.callbacks):  # type: ignore[attr-defined]
                if hasattr(type(each), "_check_run") and phase.command == "fit":
                    each._check_run(trainer)  # type: ignore[union-attr]
    return Outline(phase, trainer, model, data, optimizers)


def _check_strategy(phase: Phase) -> None:
    """The arguments of ours, which a Trainer for any machine leaves out."""
    if phase.builder.streams:
        with under_key("trainer.strategy"):
            WSEStrategy(**phase.builder.config.trainer.strategy.get("init_args", {}))


def _without_weights(
    phase: Phase, command: str | None, trainer: Trainer, data: LightningDataModule | None
) -> tuple[LightningModule, list[Optimizer] | None]:
    # Each way suits more constructors than the one before, and costs more.
    frugal: list[contextlib.AbstractContextManager[Any]] = [torch.device("meta"), _hollow()]
    for way in frugal:
        try:
            with way:
                model = _complete_model(phase, trainer, data)
            break
        except Exception as error:
            if not is_about_meta(error):
                raise
    else:
        model = _complete_model(phase, trainer, data)
    if phase.keeps_own_checkpoints:
        with under_key("model"):
            return model, list(model._check(command))  # type: ignore[operator]
    if phase.command != "fit":
        return model, []
    try:
        with under_key("optimizer"):
            return model, loops.make_optimizers(model)
    except Exception as error:
        # Anything but a refusal may be for want of the data or the weights. The run itself will show.
        if isinstance(error, UsageError) and not is_about_meta(error):
            raise
        if _is_optimizers_refusal(error) and not is_overridden("setup", model):
            raise UsageError(f"model: configure_optimizers: {error}") from error
        if phase.index and not is_about_meta(error):
            phase.notify(f"model: its `configure_optimizers` cannot run yet ({error!r:.200}), so it is not checked.")
        return model, None


def _is_optimizers_refusal(error: Exception) -> bool:
    """A scheduler's may come from a length that is only guessed here."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "")
    is_refusal = isinstance(error, ValueError) and not is_about_meta(error)
    return is_refusal and module.startswith("torch.optim") and "lr_scheduler" not in module


@contextlib.contextmanager
def _hollow() -> Iterator[None]:
    hollowing = Hollowing()
    with hollowing.installed(), hollowing.active():
        yield


def _complete_model(phase: Phase, trainer: Trainer, data: LightningDataModule | None) -> LightningModule:
    model = phase.builder.build_model()
    if not phase.keeps_own_checkpoints:
        loops.attach(trainer, model, data, phase.command)
    globs = phase.own.get("freeze", ())
    waits_for_setup = is_overridden("setup", model) and not phase.keeps_own_checkpoints
    if waits_for_setup and (is_overridden("configure_model", model) or unmatched(model, ["*", *globs])):
        try:
            model.setup(phase.command)
        except Exception as error:
            phase.notify(f"model: its `setup` cannot run yet ({error!r:.200}), so its layers are not checked.")
            return model
    model.configure_model()
    # As in the run, so that LoRA's adapters are counted and carried.
    for callback in () if phase.keeps_own_checkpoints else trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, Callback):
            with under_key("trainer.callbacks"):
                callback._prepare_model(model)
    freeze(model, globs)
    return model


def _check_loader(phase: Phase, model: LightningModule, data: LightningDataModule | None) -> None:
    hook = f"{SPLIT_OF_STAGE[phase.command]}_dataloader"
    built = data is not None or not phase.builder.config.get("data")
    if built and not is_overridden(hook, model) and not (data is not None and is_overridden(hook, data)):
        raise UsageError(f"data: `{phase.command}` needs a `{hook}`, and neither the data nor the model has one.")
