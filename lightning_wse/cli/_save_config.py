"""Saves each run's full config in its log folder."""

import os
from itertools import chain, count

from fsspec.core import url_to_fs
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import SaveConfigCallback


class SaveNumberedConfig(SaveConfigCallback):
    """Takes the next free name where ``config.yaml`` exists: Lightning would stop, or overwrite a user's recipe."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        filesystem, folder = url_to_fs(str(trainer.log_dir))
        names = chain(["config.yaml"], (f"config-{number}.yaml" for number in count(1)))
        self.config_filename = next(name for name in names if not filesystem.exists(os.path.join(folder, name)))
        super().setup(trainer, pl_module, stage)
