"""Stops a run whose loss has gone wrong."""

import math
from typing import Any

from torch import Tensor
from torch.nn import Module

from lightning_wse.callbacks._base import Callback, Outputs
from lightning_wse.callbacks._view import TrainerView


class CheckLoss(Callback):
    """Raises ValueError on a NaN, infinite or non-scalar loss, before it can reach the weights."""

    # Not `on_after_forward`, which Lightning's manual optimization does not have.
    def on_before_backward(self, trainer: TrainerView, model: Module, outputs: Outputs) -> None:
        _check(outputs.get("loss"), f"step {trainer._logging_step}")

    def on_validate_batch_end(
        self, trainer: TrainerView, model: Module, outputs: Outputs, batch: Any, batch_idx: int
    ) -> None:
        _check(outputs.get("loss"), f"validation batch {batch_idx}")


def _check(loss: Tensor | float | None, where: str) -> None:
    if isinstance(loss, Tensor):
        if loss.numel() != 1:
            raise ValueError(
                f"The loss of {where} has the shape {list(loss.shape)}, and must be a scalar. "
                "Return its mean or its sum from the model."
            )
        loss = loss.item()
    if loss is not None and not math.isfinite(loss):
        raise ValueError(
            f"The loss of {where} is {'NaN' if math.isnan(loss) else 'infinite'}. Check the batch for bad values "
            "or a mask that hides every token, or try a lower learning rate or gradient clipping."
        )
