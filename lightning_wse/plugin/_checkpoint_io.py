"""Writes and reads ordinary Lightning checkpoints without holding the whole file in memory."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_wse._atomic import atomic_write
from lightning_wse.streaming._tensors import is_plain, tensors_in


class StreamingCheckpointIO(TorchCheckpointIO):
    """Local files stream. Other file systems are left to Lightning."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        target = _local(path)
        if target is None or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with atomic_write(target) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(
        self,
        path: str | Path,
        map_location: Callable[..., Any] | None = lambda storage, location: storage,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        source = _local(path)
        if source is None or not zipfile.is_zipfile(source):
            return super().load_checkpoint(path, map_location, weights_only)
        checkpoint: dict[str, Any] = torch.load(source, map_location, weights_only=weights_only, mmap=True)
        # Weights and optimizer arrays are copied into MemoryX. The rest would keep the file mapped for the whole run.
        for key, value in checkpoint.items():
            for tensor in tensors_in(value):
                if key != "state_dict" and (key != "optimizer_states" or not tensor.dim()) and is_plain(tensor):
                    tensor.data = tensor.data.clone()
        return checkpoint


def _local(path: str | Path) -> Path | None:
    filesystem, name = url_to_fs(str(path))
    return Path(name) if isinstance(filesystem, LocalFileSystem) else None
