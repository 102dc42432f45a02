"""Logs tensors from inside the model."""

from torch import Tensor

from lightning_wse.callbacks._listener import Listener
from lightning_wse.callbacks._view import TrainerView


class SummaryTensorListener(Listener):
    """Logs the matching outputs of modules, and gradients of those, as `<listener_name>/<tensor>`."""

    def _receive(self, trainer: TrainerView, name: str, tensor: Tensor) -> None:
        self._values[name] = tensor.to("cpu", copy=True)
