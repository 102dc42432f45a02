"""Gives .mdl files to Lightning's ordinary strategies."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import move_data_to_device

from lightning_wse.formats import _mdl_reader
from lightning_wse.formats._mdl_lightning import from_model_zoo, is_named_mdl, to_model_zoo, warn_of_left_out
from lightning_wse.formats._mdl_writer import save_mdl
from lightning_wse.streaming import _machine


class MdlCheckpointIO(TorchCheckpointIO):
    """Saves and loads a path that ends in `.mdl` in Model Zoo's format and layout, and any other as Lightning does.

    For `L.Trainer(plugins=[MdlCheckpointIO()])`. `WSEStrategy` does this by itself.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        # Lightning refuses any storage_options.
        if not is_named_mdl(path) or storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        filesystem, name = url_to_fs(str(path))
        if isinstance(filesystem, LocalFileSystem):
            return save_mdl(to_model_zoo(checkpoint, path), name)
        with tempfile.TemporaryDirectory(dir=_machine.default_folder()) as folder:
            copy = Path(folder, Path(name).name)
            save_mdl(to_model_zoo(checkpoint, path), copy)
            filesystem.put_file(str(copy), name)

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if not is_named_mdl(path):
            return super().load_checkpoint(path, map_location or (lambda storage, _: storage), weights_only)
        filesystem, name = url_to_fs(str(path))
        scratch = _machine.default_folder()
        with contextlib.ExitStack() as stack:
            if not isinstance(filesystem, LocalFileSystem):
                remote, name = name, stack.enter_context(tempfile.NamedTemporaryFile(dir=scratch)).name
                filesystem.get_file(remote, name)
            state, memory = _mdl_reader.read(stack.enter_context(_mdl_reader.open_mdl(name)), path, scratch)
        # These strategies hold everything in memory, and an optimizer keeps the very tensors that it is given.
        memory.copy_out_kept_tensors()
        checkpoint = from_model_zoo(state, path)
        warn_of_left_out(checkpoint, path)
        return checkpoint if map_location is None else move_data_to_device(checkpoint, torch.device(map_location))
