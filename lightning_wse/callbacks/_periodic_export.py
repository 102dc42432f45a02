"""Writes Hugging Face folders as training goes on."""

import os
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from torch.nn import Module

from lightning_wse._checks import check_counts
from lightning_wse.callbacks._exporting import Dtype, Exporting, is_trial, model_of
from lightning_wse.callbacks._plain_view import PlainView
from lightning_wse.callbacks._stepping import falls_on
from lightning_wse.callbacks._view import TrainerView
from lightning_wse.data import HDF5DataModule, RawDatasetProcessor, ScheduledDataModule
from lightning_wse.formats._hf_export import as_transformers
from lightning_wse.formats._hf_tokenizer import Companions, check_eos_ids


class PeriodicExport(Exporting):
    """Writes `<path>/step-<s>` after each step whose s, counted from 0, is above 1 and a multiple of n, and the last.

    Args:
        path: The folder that holds the exports. One of the same step is replaced.
        every_n_steps: n.
        tokenizer: A folder or a name on the hub. By default that of raw training data, or of the pretrained model.
        dtype: By default that of the weights.
        eos_token_ids: Generation stops at these, beside the tokenizer's own.
        pad_tokenizer: Whether the tokenizer gains `<|padding_0|>` and so on, up to the model's vocabulary.
        required: If false, a model that transformers cannot express gives a warning and no exports.
    """

    def __init__(
        self,
        path: str | os.PathLike,
        every_n_steps: int,
        tokenizer: str | None = None,
        dtype: Dtype | None = None,
        eos_token_ids: list[int] | None = None,
        pad_tokenizer: bool = False,
        required: bool = True,
    ) -> None:
        super().__init__(path, tokenizer, dtype, overwrite=True)
        check_counts(1, every_n_steps=every_n_steps)
        check_eos_ids("eos_token_ids", eos_token_ids)
        self.every_n_steps = every_n_steps
        self.eos_token_ids = eos_token_ids
        self.pad_tokenizer = pad_tokenizer
        self.required = required
        # None from the start of a fit until the model has been checked.
        self._is_on: bool | None = False
        self._is_owed = self._has_told = False

    def _adjust(self, companions: Companions) -> None:
        if self.pad_tokenizer:
            companions.pad_tokenizer()
        companions.stop_at(self.eos_token_ids)

    def _tell(self, notice: str) -> None:
        if not self._has_told:
            super()._tell(notice)

    def _path_at(self, steps_made: int) -> Path:
        return self.path / f"step-{steps_made - 1}"

    def _can_export(self, module: Module) -> bool:
        try:
            if not self.required:
                as_transformers(model_of(module, module.state_dict()), None)
        except ValueError as error:
            rank_zero_warn(f"Nothing will be exported to {self.path}: {error}")
            return False
        self._check_at(self._path_at(1), module)
        return True

    def on_enter_fit(
        self, trainer: TrainerView, stack: Any, train_dataloader: Any, val_dataloader: Any, loop: Any
    ) -> None:
        self._is_on, self._is_owed = False if is_trial(trainer) else None, False
        self._found_tokenizer = _tokenizer_of(getattr(trainer._lightning, "datamodule", None))

    def _decide(self, trainer: TrainerView) -> None:
        """Once any checkpoint is loaded, which may say where the model and its tokenizer came from."""
        if self._is_on is None:
            self._is_on = self._can_export(trainer.model)

    def on_before_load_checkpoint(self, trainer: TrainerView, ckpt_path: str | None) -> None:
        if ckpt_path is None:
            self._decide(trainer)

    def on_load_checkpoint(self, trainer: TrainerView, state_dict: dict) -> None:
        self._decide(trainer)

    def on_fit_start(self, trainer: TrainerView, train_dataloader: Any, val_dataloader: Any, loop: Any) -> None:
        self._decide(trainer)

    def on_train_batch_end(self, trainer: TrainerView, model: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._is_owed = True
        # The last one waits, so that its failure cannot cost the final checkpoint.
        is_due = falls_on(_steps_made(trainer), self.every_n_steps) and not trainer.is_final_iteration
        if self._is_on and is_due and trainer.should_run_optimizer_step:
            self._write(trainer)

    def on_fit_end(self, trainer: TrainerView, loop: Any) -> None:
        """A rerun of a finished fit makes up for an export that is missing."""
        is_missing = not (self._path_at(_steps_made(trainer)) / "config.json").exists()
        if trainer._lightning is not None:
            is_missing = trainer._lightning.strategy.broadcast(is_missing)
        if self._is_on and _steps_made(trainer) and (self._is_owed or is_missing):
            self._write(trainer)

    def _write(self, trainer: TrainerView) -> None:
        self._export_from(trainer, self._path_at(_steps_made(trainer)))
        self._is_owed, self._has_told = False, True


def _steps_made(trainer: TrainerView) -> int:
    """The view counts as Lightning's loggers do, which a restart or a later phase puts out of step."""
    is_lightnings = isinstance(trainer, PlainView) and trainer.model.automatic_optimization
    return trainer.lightning.global_step if is_lightnings else trainer.global_step  # type: ignore[attr-defined]


def _tokenizer_of(data: Any) -> str | None:
    """That of raw training data."""
    data = data.data if isinstance(data, ScheduledDataModule) else data
    train = data._processors["train"] if isinstance(data, HDF5DataModule) else None
    return train._config.processing.huggingface_tokenizer if isinstance(train, RawDatasetProcessor) else None
