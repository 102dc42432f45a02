"""Gives a model the optimizer and scheduler of the recipe's ``optimizer:`` and ``lr_scheduler:`` sections."""

from functools import partial
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI, instantiate_class
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden


def attach_optimizer(model: LightningModule, optimizer: Namespace, lr_scheduler: Namespace | None) -> None:
    """Build them when the Trainer asks: LightningCLI does so at once, before ``configure_model`` makes any layer."""
    if is_overridden("configure_optimizers", model):
        rank_zero_warn(f"The recipe's `optimizer` replaces `{type(model).__name__}.configure_optimizers`.")
    model.configure_optimizers = partial(_configure, model, optimizer, lr_scheduler)  # type: ignore[method-assign]


def _configure(model: LightningModule, optimizer_init: Any, scheduler_init: Any) -> Any:
    optimizer = instantiate_class(model.parameters(), optimizer_init)
    scheduler = instantiate_class(optimizer, scheduler_init) if scheduler_init else None
    return LightningCLI.configure_optimizers(model, optimizer, scheduler)
