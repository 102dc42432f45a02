"""A phase's objects without their weights, which the checks, the plan and the run all read."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim import Optimizer

from lightning_wse.models import LanguageModel
from lightning_wse.recipe._errors import UsageError, under_key
from lightning_wse.recipe._phase import Phase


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
    def owner(self) -> Any:
        """The `lightning_wse.Trainer` inside a Model Zoo phase's module. None for any other."""
        return self.model._owner if self.phase.keeps_own_checkpoints else None

    @property
    def trained(self) -> torch.nn.Module:
        """The model as its callbacks see it."""
        return self.owner.model if self.owner else self.model

    @property
    def callbacks(self) -> list[Any]:
        return self.owner.all_callbacks if self.owner else self.trainer.callbacks  # type: ignore[attr-defined]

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


def shapes_of(weights: dict[str, Any]) -> dict[str, torch.Size]:
    tensors = {name: each for name, each in weights.items() if isinstance(each, torch.Tensor)}
    return {name: each.shape for name, each in tensors.items() if not torch.nn.parameter.is_lazy(each)}
