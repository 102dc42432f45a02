"""What the tensor listeners have in common."""

import difflib
import fnmatch

from torch import Tensor

from lightning_wse.callbacks._tap import GRADIENT, Tapping
from lightning_wse.callbacks._view import TrainerView


class Listener(Tapping):
    """
    Args:
        listener_name: The prefix of the tags.
        tensor_names: A glob or several, over the names in `available_tensor_names.txt`.
    """

    def __init__(self, listener_name: str, tensor_names: str | list[str]) -> None:
        if not isinstance(listener_name, str) or not listener_name:
            raise ValueError(f"listener_name={listener_name!r} must be a name, with which the tags will start.")
        globs = list(tensor_names) if isinstance(tensor_names, (list, tuple)) else [tensor_names]
        if not globs or not all(isinstance(each, str) for each in globs):
            raise ValueError(f"tensor_names={tensor_names!r} must be a glob or a list of globs.")
        self.listener_name = listener_name
        self.tensor_names = globs
        self._checked = False
        self._logs = False
        self._values: dict[str, Tensor] = {}

    def _taps(self, trainer: TrainerView) -> bool:
        self._values = {}
        self._logs = trainer.is_log_step and trainer._is_global_zero
        return self._logs or not self._checked

    def _wants(self, name: str) -> bool:
        return self._logs and any(fnmatch.fnmatchcase(name, glob) for glob in self.tensor_names)

    def _seen(self, trainer: TrainerView, names: list[str]) -> None:
        if self._checked:
            return
        if not trainer.model.training and not any(name.endswith(GRADIENT) for name in names):
            names = [*names, *(name + GRADIENT for name in names)]
        for glob in self.tensor_names:
            if not any(fnmatch.fnmatchcase(name, glob) for name in names):
                nearest = difflib.get_close_matches(glob, names, cutoff=0)
                raise ValueError(
                    f"{type(self).__name__} {self.listener_name!r}: {glob!r} in tensor_names matches no module's "
                    f"output or gradient. The nearest names are {nearest}, and DumpAvailableTensorNames lists them all."
                )
        self._checked = True

    def _after_batch(self, trainer: TrainerView) -> None:
        values, self._values = self._values, {}
        trainer.log_metrics(**{f"{self.listener_name}/{name}": value.cpu() for name, value in values.items()})
