"""Logs the norms of tensors from inside the model."""

import torch
from torch import Tensor

from lightning_wse.callbacks._listener import Listener
from lightning_wse.callbacks._view import TrainerView
from lightning_wse.models._dtypes import widened


class NormTensorListener(Listener):
    """Logs the L2 norm of each match as `<listener_name>/<tensor>`, and that of all as `<listener_name>/__all__`."""

    def _receive(self, trainer: TrainerView, name: str, tensor: Tensor) -> None:
        self._values[name] = torch.linalg.vector_norm(widened(tensor))

    def _after_batch(self, trainer: TrainerView) -> None:
        if self._values:
            self._values["__all__"] = torch.linalg.vector_norm(
                torch.stack([each.cpu() for each in self._values.values()])
            )
        super()._after_batch(trainer)
