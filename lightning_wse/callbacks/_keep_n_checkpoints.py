"""Deletes old checkpoints."""

import os
import weakref

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_wse._checks import check_sizes
from lightning_wse.callbacks._base import Callback
from lightning_wse.callbacks._view import TrainerView

# By trainer, so that a callback which moves on to another one leaves the first one's files alone.
_written: "weakref.WeakKeyDictionary[TrainerView, list[str]]" = weakref.WeakKeyDictionary()


class KeepNCheckpoints(Callback):
    """Keeps the newest of the checkpoints that this trainer wrote. Those of other runs and phases are never touched.

    Args:
        n: How many to keep. None keeps all.
    """

    def __init__(self, n: int | None = None) -> None:
        if n is not None:
            check_sizes(n=n)
        self.n = n

    def on_after_save_checkpoint(self, trainer: TrainerView, ckpt_path: str | None) -> None:
        if self.n is None or ckpt_path is None or not trainer._is_global_zero or _is_last(trainer, ckpt_path):
            return
        earlier = [
            path for path in _written.get(trainer, []) if path != ckpt_path and get_filesystem(path).exists(path)
        ]
        paths = _written[trainer] = [*earlier, ckpt_path]
        while len(paths) > self.n:
            oldest = paths.pop(0)
            get_filesystem(oldest).rm(oldest, recursive=True)


def _is_last(trainer: TrainerView, path: str) -> bool:
    """ModelCheckpoint's `last.ckpt` is a second copy of a step, and a temporary checkpoint replaces itself."""
    names = tuple(each.CHECKPOINT_NAME_LAST for each in trainer.get_callbacks(ModelCheckpoint) if each.save_last)
    return os.path.basename(path).startswith(names) or path.endswith(".temporary.ckpt")
