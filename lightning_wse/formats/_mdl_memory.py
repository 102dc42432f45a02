"""The memory behind the large tensors of a .mdl file. It costs nothing until it is read."""

import contextlib
import errno
import mmap
import tempfile
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch

from lightning_wse.formats._mdl_layout import ALIGNMENT
from lightning_wse.streaming import _libc, _machine
from lightning_wse.streaming._sizes import format_size
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import Layout, address_of, as_bytes


class Place(NamedTuple):
    """Where a tensor lies: in the checkpoint itself, or decoded in a scratch file."""

    spooled: bool
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int


class TensorMemory:
    """Its tensors can be edited, and the checkpoint never changes. A mapping lasts as long as any of its tensors."""

    def __init__(self, file: IO[bytes], scratch: Path) -> None:
        self._scratch = scratch
        self._spool: IO[bytes] | None = None
        self._spooled = 0
        self._owned: dict[bool, mmap.mmap] = {}
        self._mappings: list[tuple[weakref.ref[mmap.mmap], int, _libc.Advice]] = []
        self._tensors: list[tuple[weakref.ref[torch.Tensor], int]] = []
        # Strict overcommit and `ulimit -d` count a private mapping as memory, and some file systems map nothing.
        with contextlib.suppress(OSError):
            self._map(file, spooled=False)

    @property
    def maps_file(self) -> bool:
        return False in self._owned

    def _map(self, file: IO[bytes], spooled: bool) -> None:
        memory = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED if spooled else mmap.MAP_PRIVATE | _libc.MAP_NORESERVE)
        # Neither undoes what a hook has edited.
        advice = _libc.Advice.DONTNEED if spooled else _libc.Advice.PAGEOUT
        self._mappings.append((weakref.ref(memory), np.frombuffer(memory, np.uint8).ctypes.data, advice))
        self._owned[spooled] = memory

    def spool(self, data: Iterable[memoryview], nbytes: int) -> int:
        """Add a tensor to the scratch file, which has no name, and return its offset."""
        if self._spool is None:
            _machine.prepare_folder(self._scratch)
            self._spool = tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115
        if nbytes > _machine.available_disk(self._scratch):
            raise OSError(errno.ENOSPC, f"a tensor of {format_size(nbytes)} does not fit")
        offset = self._spool.seek(self._spooled)
        self._spool.writelines(data)
        self._spool.flush()
        self._spooled += nbytes + -nbytes % ALIGNMENT
        return offset

    def tensor(self, place: Place) -> torch.Tensor:
        """To be called once everything is spooled."""
        if place.spooled and self._spool is not None and True not in self._owned:
            self._map(self._spool, spooled=True)
        memory, count = self._owned[place.spooled], place.nbytes // place.dtype.itemsize
        flat = torch.frombuffer(memory, dtype=place.dtype, offset=place.offset, count=count)
        tensor = Layout.of(flat.view(place.shape)).view(flat.untyped_storage())
        self._tensors.append((weakref.ref(tensor), address_of(tensor)))
        return tensor

    def close(self) -> None:
        """From now on only tensors keep the files."""
        self._owned.clear()
        if self._spool is not None:
            with contextlib.suppress(OSError):
                self._spool.close()

    def in_use(self) -> bool:
        return any(reference() is not None for reference, _, _ in self._mappings)

    def release(self) -> None:
        """Drop from memory what has been read. Safe at any moment, and from any thread."""
        for reference, start, advice in self._mappings:
            if (memory := reference()) is not None:  # Held, so that the range stays mapped.
                _libc.advise(start, len(memory), advice)

    def copy_out_kept_tensors(self, store: Store | None = None) -> None:
        """What is kept must outlive the file, which may be overwritten. The copies go to ``store``, or else to RAM."""
        held = [reference() for reference, _, _ in self._mappings]  # No new tensor can get an address in them.
        allocate: Callable[[int], torch.UntypedStorage] = torch.UntypedStorage if store is None else store.allocate
        for reference, address in self._tensors:
            if (tensor := reference()) is not None and address_of(tensor) == address:
                copy = allocate(tensor.untyped_storage().nbytes())
                as_bytes(copy).copy_(as_bytes(tensor.untyped_storage()))
                start = address - address % _libc.PAGE
                _libc.advise(start, address - start + copy.nbytes(), _libc.Advice.PAGEOUT)
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = Layout.of(tensor).view(copy)
        del held
