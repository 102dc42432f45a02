"""Writes and reads Lightning checkpoints, as .ckpt or .mdl, without holding the whole file in memory."""

from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_wse.formats import MdlCheckpointIO
from lightning_wse.formats._mdl_lightning import is_named_mdl, to_model_zoo
from lightning_wse.plugin import _checkpoint_mdl
from lightning_wse.plugin._checkpoint_reader import fetch, read
from lightning_wse.plugin._checkpoint_writer import write_checkpoint
from lightning_wse.streaming import _machine


def write_as_named(checkpoint: dict[str, Any], path: str | Path, *, follow_link: bool = True) -> None:
    if is_named_mdl(path):
        _checkpoint_mdl.write(to_model_zoo(checkpoint, path), path, None, follow_link=follow_link)
    else:
        write_checkpoint(checkpoint, path, follow_link=follow_link)


class StreamingCheckpointIO(TorchCheckpointIO):
    """Marks that the strategy handles the files itself, and serves code that calls ``strategy.checkpoint_io``."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError(
                f"save_checkpoint was given storage_options={storage_options!r}, which only a CheckpointIO of your own "
                "can use. Set a remote file system's options in fsspec's configuration."
            )
        write_as_named(checkpoint, path)

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if map_location is not None:
            if is_named_mdl(path):
                return MdlCheckpointIO().load_checkpoint(path, map_location)
            return super().load_checkpoint(path, map_location, weights_only is not False)
        scratch = _machine.default_folder()
        with fetch(path, scratch) as file:
            return read(file, path, scratch, weights_only)[0]


def checkpoint_io_for(plugin: CheckpointIO) -> CheckpointIO:
    """Ours in place of Lightning's default. A user's own stays."""
    layer: Any = plugin
    while layer is not None:
        if isinstance(layer, AsyncCheckpointIO):
            raise MisconfigurationException(
                "WSEStrategy does not support AsyncCheckpointIO, which copies the whole training state in memory and "
                "lets the previous checkpoint be deleted before the new one is written. Remove it from `plugins`."
            )
        layer = getattr(layer, "checkpoint_io", None)
    return StreamingCheckpointIO() if type(plugin) in (TorchCheckpointIO, MdlCheckpointIO) else plugin
