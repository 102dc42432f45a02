"""The part of the strategy that saves and loads checkpoints."""

import abc
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_wse.plugin._checkpoint_io import StreamingCheckpointIO
from lightning_wse.plugin._ranks import Ranks
from lightning_wse.streaming._engine import Engine


class Checkpoints(Ranks):
    _exclude_frozen = False

    @property
    @abc.abstractmethod
    def _engine(self) -> Engine: ...

    def set_world_ranks(self) -> None:
        super().set_world_ranks()
        if type(self.checkpoint_io) is TorchCheckpointIO:
            self.checkpoint_io = StreamingCheckpointIO()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        with self._engine.sweeping():
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        with self._engine.building():
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)
            self._engine.adopt_state(optimizer)
