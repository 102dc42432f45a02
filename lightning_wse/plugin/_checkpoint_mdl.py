"""Writes and reads a state as a .mdl file, under any strategy, without holding it in memory."""

import contextlib
import gc
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from lightning_wse.formats import _mdl_reader, _mdl_writer
from lightning_wse.formats._mdl_layout import PIECE
from lightning_wse.plugin._checkpoint_reader import open_checkpoint
from lightning_wse.plugin._checkpoint_writer import write_file
from lightning_wse.plugin._sweeper import sweeping, sweeping_behind
from lightning_wse.streaming import _machine, _torch
from lightning_wse.streaming._store import Store


def write(state: Mapping[str, Any], path: str | Path, store: Store | None, *, follow_link: bool = True) -> None:
    """``store`` is the engine's, or None under another strategy."""
    fill = _mdl_writer.prepare(state, path)

    def serialize(file: IO[bytes]) -> None:
        if file.readable() and file.seekable():
            return fill(file)
        # HDF5 goes back and forth in its file, which an upload cannot.
        _machine.prepare_folder(_scratch(store))
        with tempfile.TemporaryFile(dir=_scratch(store)) as spool:
            fill(spool)
            spool.seek(0)
            shutil.copyfileobj(spool, file, PIECE)

    sweep = contextlib.nullcontext() if store is None else sweeping_behind(state, store)
    with sweep, _torch.unobserved():
        write_file(dict(state), path, serialize, follow_link=follow_link)


@contextlib.contextmanager
def reading(path: str | Path, store: Store | None) -> Iterator[dict[str, Any]]:
    """The state, until the block ends. Then it is emptied, and any tensor kept from it is copied off the file."""
    with _mdl_reader.open_mdl(path) if os.path.exists(path) else open_checkpoint(path, _scratch(store)) as file:
        state, memory = _mdl_reader.read(file, path, _scratch(store))

    def release() -> None:
        memory.release()
        if store is not None:
            store.release()

    with sweeping(release):
        yield state
        state.clear()
        if memory.in_use():
            gc.collect()
            with _torch.unobserved():
                memory.copy_out_kept_tensors(store if store is not None and store.on_disk else None)


def _scratch(store: Store | None) -> Path:
    return _machine.default_folder() if store is None else store.folder
