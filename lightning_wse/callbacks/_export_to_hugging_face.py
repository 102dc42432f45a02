"""Leaves the trained model as a Hugging Face folder."""

import os
from typing import Any

from torch.nn import Module

from lightning_wse.callbacks._exporting import Dtype, Exporting, is_trial
from lightning_wse.callbacks._view import TrainerView


class ExportToHuggingFace(Exporting):
    """Writes the model, with its LoRA adapters merged and with its tokenizer, when a fit has run to its end.

    Args:
        path: The folder to make.
        tokenizer: A folder or a name on the hub. By default that of the pretrained model.
        dtype: By default that of the weights.
        overwrite: Whether to replace an earlier export.
    """

    def __init__(
        self, path: str | os.PathLike, tokenizer: str | None = None, dtype: Dtype | None = None, overwrite: bool = False
    ) -> None:
        super().__init__(path, tokenizer, dtype, overwrite)

    def on_enter_fit(
        self, trainer: TrainerView, stack: Any, train_dataloader: Any, val_dataloader: Any, loop: Any
    ) -> None:
        if not is_trial(trainer):
            self._check(trainer.model)

    def on_fit_end(self, trainer: TrainerView, loop: Any) -> None:
        if not is_trial(trainer):
            self._export_from(trainer, self.path)

    def _check(self, module: Module) -> None:
        self._check_at(self.path, module)
