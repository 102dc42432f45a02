"""Trains low-rank adapters in place of the weights."""

from typing import Any

from torch.nn import Module

from lightning_wse.callbacks._base import Callback
from lightning_wse.callbacks._view import TrainerView
from lightning_wse.models._lora import make_model_lora
from lightning_wse.models._lora_params import LoraParams, lora_configs
from lightning_wse.streaming._optimizer import parameters_of


class Lora(Callback):
    """Adds `lora_A` and `lora_B` to Linear and Embedding layers, and freezes all else.

    Args:
        lora_params: `r`, `alpha`, `dropout`, `fan_in_fan_out`, `merge_weights` and `target_modules`, or a list of such
            mappings. `target_modules` names classes, which must all occur on the way from the model to a layer.
    """

    def __init__(self, lora_params: LoraParams | list[LoraParams]) -> None:
        lora_configs(lora_params)
        self.lora_params = lora_params

    def _prepare_model(self, model: Module) -> None:
        make_model_lora(model, self.lora_params)

    def on_fit_start(self, trainer: TrainerView, train_dataloader: Any, val_dataloader: Any, loop: Any) -> None:
        optimizers = getattr(trainer._lightning, "optimizers", ())
        trained = [each for optimizer in optimizers for each in parameters_of(optimizer)]
        if trained and not any(each.requires_grad for each in trained):
            raise ValueError(
                "Lora has frozen every parameter of the optimizer, which was made before the adapters were added. "
                "Give the Trainer a function that makes the optimizer from the model, or call "
                "lightning_wse.models.make_model_lora(model, lora_params) before making it."
            )
