"""A checkpoint's file as memory that costs nothing until it is read."""

import errno
import mmap
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from lightning_wse.streaming import _libc, _machine, _torch
from lightning_wse.streaming._sizes import KIB, format_size
from lightning_wse.streaming._store import lack_of_room
from lightning_wse.streaming._tensors import Layout, address_of, is_plain, tensors_in

_MAP_NORESERVE = 0x4000
# Step counts, scores and random states are kept by whoever loads them, and must not keep the file mapped.
_SMALLEST_MAPPED = 16 * KIB


class MappedFile:
    """Its tensors can be edited, and the file never changes. The mapping lasts as long as any of them."""

    def __init__(self, file: IO[bytes], scratch: Path) -> None:
        try:
            memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            # Unlike DONTNEED, this never undoes what a hook has edited.
            self._advice = _libc.Advice.PAGEOUT
        except OSError as error:
            # Strict overcommit and `ulimit -d` count a private mapping as memory, and some file systems map nothing.
            if error.errno not in (errno.ENOMEM, errno.ENODEV):
                raise
            memory = _map_copy(file, scratch)
            self._advice = _libc.Advice.DONTNEED
        self._owned: mmap.mmap | None = memory
        self._memory = weakref.ref(memory)
        self._start, self._size = np.frombuffer(memory, np.uint8).ctypes.data, len(memory)
        self._tensors: list[weakref.ref[torch.Tensor]] = []

    def storage(self, offset: int, nbytes: int) -> torch.UntypedStorage:
        with _torch.unobserved():
            data = torch.frombuffer(self._owned, dtype=torch.uint8, offset=offset, count=nbytes)
            return (data.clone() if nbytes < _SMALLEST_MAPPED else data).untyped_storage()

    def hand_over(self, checkpoint: Any) -> None:
        """From here on, only the checkpoint's tensors keep the file mapped."""
        self._tensors = [weakref.ref(tensor) for tensor in tensors_in(checkpoint) if self._holds(tensor)]
        self._owned = None

    def _holds(self, tensor: torch.Tensor) -> bool:
        return is_plain(tensor) and 0 <= address_of(tensor) - self._start < self._size

    def in_use(self) -> bool:
        return self._memory() is not None

    def release(self) -> None:
        """Drop from memory what has been read. Safe at any moment, and from any thread."""
        memory = self._memory()  # Held, so that the range stays mapped.
        if memory is not None:
            _libc.advise(self._start, self._size, self._advice)

    def copy_out_kept_tensors(self) -> None:
        """What a callback keeps must outlive the file, which may be deleted or overwritten in the course of a run."""
        memory = self._memory()  # Held, so that no new tensor can be given an address in its range.
        if memory is None:
            return
        copies: dict[int, torch.UntypedStorage] = {}
        for reference in self._tensors:
            if (tensor := reference()) is not None and self._holds(tensor):
                storage = tensor.untyped_storage()
                if storage.data_ptr() not in copies:
                    copies[storage.data_ptr()] = storage.clone()
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = Layout.of(tensor).view(copies[storage.data_ptr()])


def _map_copy(file: IO[bytes], scratch: Path) -> mmap.mmap:
    _machine.prepare_folder(scratch)
    try:
        with tempfile.TemporaryFile(dir=scratch) as copy:
            file.seek(0)
            shutil.copyfileobj(file, copy)
            copy.flush()
            return mmap.mmap(copy.fileno(), 0, mmap.MAP_SHARED)
    except OSError as error:
        size = format_size(os.fstat(file.fileno()).st_size)
        problem = f"the system will not map a checkpoint of {size} in place, and a copy failed ({error.strerror})"
        raise lack_of_room(problem, scratch) from None
