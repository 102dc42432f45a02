"""Logs what the model is given."""

from typing import Any

from torch.nn import Module

from lightning_wse.callbacks._base import Callback
from lightning_wse.callbacks._tap import named_tensors
from lightning_wse.callbacks._view import TrainerView


class LogInputSummaries(Callback):
    """Logs each tensor of the batch as `input.<key>`, in training and in validation."""

    def on_before_forward(self, trainer: TrainerView, model: Module, batch: Any, args: list, kwargs: dict) -> None:
        if trainer.is_log_step:
            trainer.log_metrics(**{".".join(path): each for path, each in named_tensors(batch, ("input",))})
