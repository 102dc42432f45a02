"""Saves each run's full config in its log folder."""

import os
from itertools import chain, count

from fsspec.core import url_to_fs
from lightning.pytorch import Callback, LightningModule, Trainer


class SaveNumberedConfig(Callback):
    """Takes the next free name where ``config.yaml`` exists: Lightning would stop, or overwrite a user's recipe."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._saved = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._saved or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        self._saved = True
        filesystem, folder = url_to_fs(str(trainer.log_dir))  # Every rank takes part in finding the folder.
        if trainer.is_global_zero:
            names = chain(["config.yaml"], (f"config-{number}.yaml" for number in count(1)))
            paths = (os.path.join(folder, name) for name in names)
            filesystem.makedirs(folder, exist_ok=True)
            filesystem.pipe_file(next(path for path in paths if not filesystem.exists(path)), self._text.encode())
