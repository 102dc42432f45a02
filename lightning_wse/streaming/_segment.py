"""One mapping of MemoryX, in host memory or over a scratch file, cut into storages."""

import ctypes
import os
import tempfile
import threading
import weakref
from collections import deque
from pathlib import Path

import numpy as np
import torch

from lightning_wse.streaming import _libc
from lightning_wse.streaming._extents import Extents
from lightning_wse.streaming._libc import Advice
from lightning_wse.streaming._sizes import MIB, round_up

HUGE_PAGE = 2 * MIB
# torch's own alignment. Vector kernels may round differently at another one.
ALIGNMENT = 64


class Segment:
    """The mapping lasts as long as this object or any storage cut from it, so no tensor can dangle."""

    def __init__(self, size: int, folder: Path | None) -> None:
        self.size = round_up(size, HUGE_PAGE)
        self.start = _libc.map_memory(self.size, HUGE_PAGE)
        self.end = self.start + self.size
        weakref.finalize(self, _libc.unmap, self.start, self.size).atexit = False
        self.folder: Path | None = None
        self._bytes = np.ctypeslib.as_array(ctypes.cast(self.start, ctypes.POINTER(ctypes.c_uint8)), (self.size,))
        self._extents = Extents(self.size)
        self._lock = threading.Lock()
        # A storage can die on any thread, even inside `take`, so its range is only queued then.
        self._returned: deque[tuple[int, int]] = deque()
        self.high_water = 0
        if folder is None:
            _libc.back(self.start, self.size, None)
        else:
            self.move_to_disk(folder)

    def move_to_disk(self, folder: Path) -> None:
        """Put a file with the same content behind the same addresses, so that every tensor and view follows."""
        # The file has no name, so the kernel frees it however the process ends.
        with tempfile.TemporaryFile(dir=folder) as file:
            # In a sparse file, a full disk would show as SIGBUS in the middle of a step.
            os.posix_fallocate(file.fileno(), 0, self.size)
            file.write(self._bytes[: self.high_water].data)
            file.flush()
            _libc.back(self.start, self.size, file.fileno())
        self.folder = folder

    def use_huge_pages(self, enabled: bool) -> None:
        """A fault maps a whole huge page: ten times as fast, but too coarse for a very small budget."""
        _libc.advise(self.start, self.size, Advice.HUGEPAGE if enabled else Advice.NOHUGEPAGE)
        _libc.advise(self.start, self.size, Advice.NORMAL if enabled else Advice.RANDOM)

    def take(self, nbytes: int) -> torch.UntypedStorage | None:
        """A storage of its own for each tensor: with a shared one, saving any tensor would write them all."""
        size = round_up(nbytes, ALIGNMENT)
        with self._lock:
            offset = self._collect().take(size)
            if offset is None:
                return None
            self.high_water = max(self.high_water, offset + size)
        block = self._bytes[offset : offset + nbytes]
        weakref.finalize(block, self._give, offset, size).atexit = False
        return torch.frombuffer(block, dtype=torch.uint8).untyped_storage()

    def _give(self, offset: int, size: int) -> None:
        self._returned.append((offset, size))

    def _collect(self) -> Extents:
        while self._returned:
            self._extents.give(*self._returned.popleft())
        return self._extents

    @property
    def free_bytes(self) -> int:
        with self._lock:
            return self._collect().free_bytes

    def release(self, start: int, end: int) -> None:
        """Drop from memory whatever part of an address range lies in this segment's file."""
        start, end = max(start, self.start), min(end, self.end)
        # On anything but a shared file mapping, this advice would erase the data.
        if self.folder is not None and start < end:
            start -= start % _libc.PAGE
            _libc.advise(start, end - start, Advice.DONTNEED)

    def release_free_memory(self) -> None:
        with self._lock:
            for start, end in self._collect().free:
                start, end = round_up(start, _libc.PAGE), end - end % _libc.PAGE
                if start < end:
                    _libc.advise(self.start + start, end - start, Advice.DONTNEED)
