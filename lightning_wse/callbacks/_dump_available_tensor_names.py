"""Lists what the tensor listeners can listen to."""

from lightning_wse.callbacks._tap import Tapping
from lightning_wse.callbacks._view import TrainerView


class DumpAvailableTensorNames(Tapping):
    """Writes the names of the modules' outputs and of their gradients to `available_tensor_names.txt`."""

    def __init__(self) -> None:
        self._names: dict[str, None] = {}

    def _taps(self, trainer: TrainerView) -> bool:
        return trainer.is_first_iteration and trainer._is_global_zero

    def _wants(self, name: str) -> bool:
        return False

    def _seen(self, trainer: TrainerView, names: list[str]) -> None:
        # Training's names stay, since a validation has no gradients and may write to the same folder.
        self._names.update(dict.fromkeys(names))
        text = "".join(f"{name}\n" for name in self._names)
        (trainer._work_dir / "available_tensor_names.txt").write_text(text, encoding="utf-8")
