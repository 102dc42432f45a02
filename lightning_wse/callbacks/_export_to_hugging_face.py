"""Leaves the trained model as a Hugging Face folder."""

import os
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.nn import Module

from lightning_wse.callbacks._base import Callback
from lightning_wse.callbacks._plain_view import PlainView
from lightning_wse.callbacks._view import TrainerView
from lightning_wse.formats._hf_export import as_transformers
from lightning_wse.formats._hf_folder import check_folder, check_room, size_of
from lightning_wse.formats._hf_tokenizer import Companions
from lightning_wse.formats._model import Model, from_state, plain
from lightning_wse.models._checks import check_choice
from lightning_wse.models._description import describe
from lightning_wse.plugin._conversion import export
from lightning_wse.plugin._sweeper import sweeping_behind
from lightning_wse.streaming import _machine, _torch
from lightning_wse.streaming._store import Store


class ExportToHuggingFace(Callback):
    """Writes the model, with its LoRA adapters merged and with its tokenizer, when a fit has run to its end.

    Args:
        path: The folder to make.
        tokenizer: A folder or a name on the hub. By default that of the pretrained model.
        dtype: By default that of the weights.
        overwrite: Whether to replace an earlier export.
    """

    def __init__(
        self,
        path: str | os.PathLike,
        tokenizer: str | None = None,
        dtype: Literal["float32", "bfloat16", "float16"] | None = None,
        overwrite: bool = False,
    ) -> None:
        check_choice("dtype", dtype, ("float32", "bfloat16", "float16", None))
        if "://" in os.fspath(path):
            raise ValueError(f"path must be a local folder, and is {path}. Export first, and then upload the result.")
        self.path = Path(path).expanduser()
        self.tokenizer = tokenizer
        self.dtype = dtype
        self.overwrite = overwrite

    def on_enter_fit(
        self, trainer: TrainerView, stack: Any, train_dataloader: Any, val_dataloader: Any, loop: Any
    ) -> None:
        if not _is_trial(trainer):
            self._check(trainer.model)

    def on_fit_end(self, trainer: TrainerView, loop: Any) -> None:
        if not _is_trial(trainer) and trainer._is_global_zero:
            self._export(trainer.model)

    def _export(self, module: Module) -> None:
        self._check_path()
        # No store of its own is needed to release the mapped files that the weights lie in.
        with sweeping_behind(module.state_dict(), Store(_machine.default_folder())), _torch.unobserved():
            notices = export(_model_of(module), self.path, self.tokenizer, self._dtype, self._check_path)
        for notice in notices:
            rank_zero_warn(notice)
        rank_zero_info(f"Exported the model to {self.path}")

    @property
    def _dtype(self) -> torch.dtype | None:
        return getattr(torch, self.dtype) if self.dtype else None

    def _check_path(self) -> None:
        check_folder(self.path, replace=self.overwrite, how_to_replace="overwrite=True")

    def _check(self, module: Module) -> None:
        """All that would stop the export, before the training that it would waste. The weights are not read."""
        try:
            self._check_path()
            model = as_transformers(_model_of(module), self._dtype).model
            Companions(model.description.config, model.description.origin, self.tokenizer)
            check_room(self.path, size_of(model.weights))
        except ValueError as error:
            raise ValueError(f"ExportToHuggingFace: {error}") from None


def _is_trial(trainer: TrainerView) -> bool:
    return isinstance(trainer, PlainView) and bool(trainer.lightning.fast_dev_run)  # type: ignore[attr-defined]


def _model_of(module: Module) -> Model:
    description = describe(module)
    if description is None:
        raise ValueError(
            f"the model is a {type(module).__name__}, and only the decoders of lightning_wse.models can be exported. "
            "For a transformers model inside a module of your own, call its save_pretrained."
        )
    return plain(from_state(description, module.state_dict()))
