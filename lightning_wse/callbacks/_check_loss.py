"""Stops a run whose loss has gone wrong."""

import math
from typing import Any

from torch import Tensor
from torch.nn import Module

from lightning_wse.callbacks._base import Callback, Outputs
from lightning_wse.callbacks._view import TrainerView


class CheckLoss(Callback):
    """Raises ValueError on a NaN, infinite or non-scalar loss, before it can reach the weights."""

    def on_after_forward(self, trainer: TrainerView, model: Module, outputs: Outputs, batch: Any) -> None:
        loss = outputs.get("loss")
        if loss is None:
            return
        where = f"{'in' if model.training else 'in validation after'} step {trainer._logging_step}"
        if isinstance(loss, Tensor):
            if loss.numel() != 1:
                raise ValueError(
                    f"The loss {where} has the shape {list(loss.shape)}, and must be a scalar. "
                    "Return its mean or its sum from the model."
                )
            loss = loss.item()
        if not math.isfinite(loss):
            raise ValueError(
                f"The loss {where} is {'NaN' if math.isnan(loss) else 'infinite'}. Check the batch for bad values "
                "or a mask that hides every token, or try a lower learning rate or gradient clipping."
            )
