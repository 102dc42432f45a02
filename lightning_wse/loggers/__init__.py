"""Model Zoo's loggers. Each is also a Lightning logger."""

from lightning_wse.loggers._base import Logger
from lightning_wse.loggers._progress import ProgressLogger
from lightning_wse.loggers._tensorboard import TensorBoardLogger
from lightning_wse.loggers._wandb import WandbLogger

__all__ = ["Logger", "ProgressLogger", "TensorBoardLogger", "WandbLogger"]
