"""Logs the optimizer's settings, group by group."""

from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from lightning_wse._checks import check_choice
from lightning_wse.callbacks._base import Callback
from lightning_wse.callbacks._view import TrainerView


class LogOptimizerParamGroup(Callback):
    """Logs `<key>/<group index>`, the value that the step uses.

    Args:
        keys: One or several options of the parameter groups, such as "lr" or "weight_decay".
    """

    def __init__(self, keys: str | list[str]) -> None:
        self.keys = list(keys) if isinstance(keys, (list, tuple)) else [keys]
        if not self.keys or not all(isinstance(key, str) for key in self.keys):
            raise ValueError(f"keys must be a name such as 'lr', or a list of names, not {keys!r}.")

    def on_fit_start(self, trainer: TrainerView, train_dataloader: Any, val_dataloader: Any, loop: Any) -> None:
        known = sorted({key for group in _groups(trainer) for key in group} - {"params"})
        for key in self.keys if known else ():
            check_choice("An entry of LogOptimizerParamGroup's keys", key, known)

    def on_before_optimizer_step(self, trainer: TrainerView, model: Module, optimizer: Optimizer) -> None:
        values = {
            f"{key}/{index}": torch.tensor(group[key]) if isinstance(group[key], tuple) else group[key]
            for index, group in enumerate(_groups(trainer))
            for key in self.keys
            if group.get(key) is not None and any(group is own for own in optimizer.param_groups)
        }
        trainer.log_metrics(**values)


def _groups(trainer: TrainerView) -> list[dict[str, Any]]:
    """The numbers run on through a plain Trainer's further optimizers."""
    return [group for optimizer in trainer._optimizers for group in optimizer.param_groups]
