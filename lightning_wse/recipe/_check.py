"""Builds every phase without its weights, so that a mistake in the last one costs seconds."""

import contextlib
import dataclasses
import fnmatch
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim import Optimizer

from lightning_wse import WSEStrategy
from lightning_wse._checks import nearest
from lightning_wse.callbacks import Callback
from lightning_wse.models import LanguageModel
from lightning_wse.models._description import Description, describe
from lightning_wse.models._drift import drift
from lightning_wse.plugin._lightning import phases as loops
from lightning_wse.recipe._builder import quietly
from lightning_wse.recipe._errors import UsageError, under_key
from lightning_wse.recipe._hollow import Hollowing, is_about_meta
from lightning_wse.recipe._phase import Phase

LOADERS = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}
# What a machine without the recipe's devices can still build.
_ANY_MACHINE: dict[str, Any] = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto", "plugins": None}


@dataclasses.dataclass
class Outline:
    """A phase's objects, with the model on the meta device."""

    phase: Phase
    trainer: Trainer
    model: LightningModule
    data: LightningDataModule | None
    # None where they cannot be made without the data or the weights.
    optimizers: list[Optimizer] | None

    @property
    def command(self) -> str:
        """The phase's, except that a Model Zoo file with no training data can only be for validation."""
        processors = getattr(self.data, "_processors", {"train": True})
        only_validates = self.phase.keeps_own_checkpoints and not processors["train"]
        return "validate" if only_validates else self.phase.command

    @property
    def trained(self) -> torch.nn.Module:
        """The model as its callbacks see it."""
        return self.model._owner.model if self.phase.keeps_own_checkpoints else self.model  # type: ignore[union-attr,return-value]

    @property
    def callbacks(self) -> list[Any]:
        own = self.phase.keeps_own_checkpoints
        return self.model._owner.all_callbacks if own else self.trainer.callbacks  # type: ignore[union-attr,attr-defined,return-value]

    @property
    def shapes(self) -> dict[str, torch.Size]:
        return shapes_of(self.model.state_dict())

    @property
    def is_complete(self) -> bool:
        """False if layers may still be added once the data is known."""
        adds_none = type(self.model).setup is LanguageModel.setup or not is_overridden("setup", self.model)
        return self.phase.keeps_own_checkpoints or adds_none

    @property
    def folder(self) -> Path:
        """The run's folder, which holds its lock and its record."""
        if self.phase.keeps_own_checkpoints:
            return Path(self.model.model_dir)  # type: ignore[arg-type]
        folder, logger = self.trainer.default_root_dir, self.trainer.logger
        given = self.phase.builder.config.trainer
        if given.default_root_dir is None and given.logger not in (None, True) and logger and logger.save_dir:
            folder = f"{logger.save_dir}/{logger.name or ''}"
        if "://" in folder:
            raise UsageError(
                f"trainer.default_root_dir: a run of phases needs a local folder, and {folder} is not one."
            )
        return Path(folder).expanduser()

    @property
    def checkpoint_folders(self) -> list[Path]:
        savers = [each for each in self.trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
        logs = [each.save_dir for each in self.trainer.loggers if each.save_dir]
        return [self.folder, *map(Path, logs), *(Path(each.dirpath) for each in savers if each.dirpath)]

    def check_data(self) -> None:
        check = getattr(self.data, "check", None)
        if callable(check):
            with self.phase.placing_errors(), under_key("data"):
                check(self.phase.command)


class _Unstarted(Trainer):
    @property
    def estimated_stepping_batches(self) -> int:
        """Schedules ask for this, and the real answer needs the data."""
        return self.max_steps if self.max_steps > 0 else 1_000_000


def shapes_of(weights: dict[str, Any]) -> dict[str, torch.Size]:
    tensors = {name: each for name, each in weights.items() if isinstance(each, torch.Tensor)}
    return {name: each.shape for name, each in tensors.items() if not torch.nn.parameter.is_lazy(each)}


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
    strategy = phase.builder.config.trainer.strategy
    if str(getattr(strategy, "class_path", "")).endswith(".WSEStrategy"):
        with under_key("trainer.strategy"):
            WSEStrategy(**strategy.get("init_args", {}))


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
    if waits_for_setup and (is_overridden("configure_model", model) or _unmatched(model, ["*", *globs])):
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


def _unmatched(model: LightningModule, globs: Sequence[str]) -> list[str]:
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    return [glob for glob in globs if not fnmatch.filter(names, glob)]


def freeze(model: LightningModule, globs: Sequence[str]) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for glob in _unmatched(model, globs):
        hint = nearest(glob, [f"{glob}.*"] if fnmatch.filter(parameters, f"{glob}.*") else parameters)
        raise UsageError(
            f"freeze: {glob!r} matches no parameter. Their names are like {_some(list(parameters))}.{hint}"
        )
    for glob in globs:
        for name in fnmatch.filter(parameters, glob):
            parameters[name].requires_grad_(False)


def _check_loader(phase: Phase, model: LightningModule, data: LightningDataModule | None) -> None:
    hook = f"{LOADERS[phase.command]}_dataloader"
    built = data is not None or not phase.builder.config.get("data")
    if built and not is_overridden(hook, model) and not (data is not None and is_overridden(hook, data)):
        raise UsageError(f"data: `{phase.command}` needs a `{hook}`, and neither the data nor the model has one.")


def check_together(outlines: Sequence[Outline], *, on_this_machine: bool) -> None:
    """What no phase can tell alone. It also says what a change of model does to the weights."""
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
            f"carry: no weight of {source} has the name and shape of one here. They are like {_some(list(before))}, "
            f"and these like {_some(list(now))}. To start afresh, leave `model` out of `carry`."
        )
    changes = {
        "new, and start afresh": new,
        "of another shape, and start afresh": reshaped,
        "gone, and are dropped": dropped,
    }
    notes = [f"{len(names)} {what} ({_some(names)})" for what, names in changes.items() if names]
    if notes:
        phase.notify(f"model: against {source}, there are tensors that are: {'; '.join(notes)}.")


def _some(names: list[str]) -> str:
    return ", ".join([*names[:3], "..."] if len(names) > 3 else names)
