"""Trains with int8 products."""

from torch.nn import Module

from lightning_wse.callbacks._base import Callback
from lightning_wse.models._int8 import use_int8


class Int8Linear(Callback):
    """Each linear layer's output, and the gradient of its input, come from int8 operands with a scale for each row.

    The weights, their gradients and the optimizer's state stay in floating point. The layers stay so after the run.
    """

    def _prepare_model(self, model: Module) -> None:
        if not use_int8(model):
            raise ValueError(f"int8: a {type(model).__name__} has no linear layer. Leave the option out.")
