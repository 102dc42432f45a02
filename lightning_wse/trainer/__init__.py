"""Model Zoo's Trainer, and the LightningModule through which a recipe runs one."""

from lightning_wse.trainer._backend import Backend, ClusterConfig, backend
from lightning_wse.trainer._module import ModelZooModule
from lightning_wse.trainer._trainer import Trainer

__all__ = ["Backend", "ClusterConfig", "ModelZooModule", "Trainer", "backend"]
