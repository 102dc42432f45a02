"""One mapping of MemoryX, in host memory or over a scratch file, cut into storages."""

import contextlib
import ctypes
import itertools
import os
import tempfile
import threading
import weakref
from collections import deque
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch

from lightning_wse.streaming import _libc
from lightning_wse.streaming._extents import Extents
from lightning_wse.streaming._libc import Advice
from lightning_wse.streaming._sizes import MIB, round_up

HUGE_PAGE = 2 * MIB
# torch's own alignment. Vector kernels may round differently at another one.
ALIGNMENT = 64


class FileName(NamedTuple):
    """How another process of this machine finds a segment's file, which has no name of its own."""

    process: int
    descriptor: int
    size: int
    folder: Path | None


def _bytes_at(address: int, size: int) -> np.ndarray:
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (size,))


class Segment:
    """The mapping lasts as long as this object or any storage cut from it, so no tensor can dangle."""

    def __init__(self, size: int, folder: Path | None, lender: FileName | None = None) -> None:
        span = round_up(size, HUGE_PAGE)
        self.size = span if lender is None else 0  # The bytes that this process pays for.
        self.start = _libc.map_memory(span, HUGE_PAGE)
        self.end = self.start + span
        weakref.finalize(self, _libc.unmap, self.start, span).atexit = False
        self.folder: Path | None = None
        self.is_published = False
        self._descriptor: int | None = None
        self._bytes = _bytes_at(self.start, span)
        self._extents = Extents(self.size)
        self._discarded: list[tuple[int, int]] = []
        self._lock = threading.Lock()
        # A storage can die on any thread, even inside `take`, so its range is only queued then.
        self._returned: deque[tuple[int, int]] = deque()
        self.high_water = 0
        if lender is not None:
            # Read-only, so that a write which nothing has seen coming cannot reach the other ranks.
            with open(f"/proc/{lender.process}/fd/{lender.descriptor}", "rb") as file:
                self._map(file, "none")
            self.folder = folder
        elif folder is None:
            _libc.back(self.start, span, None)
        else:
            self.move_to_disk(folder)

    def move_to_disk(self, folder: Path) -> None:
        # The file has no name, so the kernel frees it however the process ends.
        with tempfile.TemporaryFile(dir=folder) as file:
            # In a sparse file, a full disk would show as SIGBUS in the middle of a step.
            os.posix_fallocate(file.fileno(), 0, len(self._bytes))
            self._move_to(file)
        self.folder = folder

    def publish(self) -> FileName:
        """Let the other ranks of the node map this segment."""
        if self._descriptor is None:
            # Unlike /dev/shm, this has no limit of its own, which is a mere 64 MiB in many containers.
            with open(os.memfd_create("memoryx"), "w+b") as file:
                file.truncate(len(self._bytes))
                self._move_to(file)
        assert self._descriptor is not None
        self.is_published = True
        return FileName(os.getpid(), self._descriptor, len(self._bytes), self.folder)

    def _move_to(self, file: IO[bytes]) -> None:
        """Put a file with the same content behind the same addresses, so that every tensor and view follows."""
        for start, end in self._used():
            file.seek(start)
            file.write(self._bytes[start:end].data)
        file.flush()
        self._map(file, "shared")

    def move_to_host(self) -> None:
        """The copy takes the file's place in one call, so that an interruption loses nothing."""
        if self.folder is None or self._descriptor is None:
            return
        span = len(self._bytes)
        address = _libc.map_memory(span, HUGE_PAGE)
        try:
            _libc.back(address, span, None)
            _libc.advise(address, span, Advice.HUGEPAGE)
            copy = _bytes_at(address, span)
            with open(self._descriptor, "rb", closefd=False) as file:
                for start, end in self._used():
                    file.seek(start)
                    file.readinto(copy[start:end].data)
        except BaseException:
            _libc.unmap(address, span)
            raise
        self.folder = self._descriptor = None
        _libc.move(address, span, self.start)
        self._close_file()

    def _used(self) -> list[tuple[int, int]]:
        with self._lock:
            gaps = sorted([(0, 0), *self._collect().free, *self._discarded, (len(self._bytes), 0)])
        return [(before[1], after[0]) for before, after in itertools.pairwise(gaps)]

    def _map(self, file: IO[bytes], writes: _libc.Writes) -> None:
        _libc.back(self.start, len(self._bytes), file.fileno(), writes)
        self._descriptor = os.dup(file.fileno())
        self._close_file = weakref.finalize(self, os.close, self._descriptor)
        self._close_file.atexit = False

    def copy_on_write(self) -> None:
        """From now on edits stay in this process, where releasing a page would undo them."""
        _libc.back(self.start, len(self._bytes), self._descriptor, "private")

    def use_huge_pages(self, enabled: bool) -> None:
        """A fault maps a whole huge page: ten times as fast, but too coarse for a very small budget."""
        _libc.advise(self.start, len(self._bytes), Advice.HUGEPAGE if enabled else Advice.NOHUGEPAGE)
        _libc.advise(self.start, len(self._bytes), Advice.NORMAL if enabled else Advice.RANDOM)

    def take(self, nbytes: int) -> torch.UntypedStorage | None:
        """A storage of its own for each tensor: with a shared one, saving any tensor would write them all."""
        size = round_up(nbytes, ALIGNMENT)
        with self._lock:
            offset = self._collect().take(size)
            if offset is None:
                return None
            self.high_water = max(self.high_water, offset + size)
        return self._storage(offset, nbytes, size)

    def view(self, offset: int, nbytes: int) -> torch.UntypedStorage:
        """A storage over a range that it does not own."""
        return self._storage(offset, nbytes, 0)

    def _storage(self, offset: int, nbytes: int, owned: int) -> torch.UntypedStorage:
        block = self._bytes[offset : offset + nbytes]
        weakref.finalize(block, self._give, offset, owned).atexit = False
        return torch.frombuffer(block, dtype=torch.uint8).untyped_storage()

    def _give(self, offset: int, size: int) -> None:
        if size:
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

    def discard_free_room(self, most: int) -> None:
        """Give up for good at most ``most`` bytes of the large free ranges."""
        before = self.size
        with self._lock:
            for start, end in list(self._collect().free):
                start = round_up(start, HUGE_PAGE)
                nbytes = min(end - start, most - (before - self.size)) // HUGE_PAGE * HUGE_PAGE
                if nbytes > 0:
                    # A file system that cannot punch holes just keeps the room.
                    with contextlib.suppress(OSError):
                        advice = Advice.DONTNEED if self._descriptor is None else Advice.REMOVE
                        _libc.advise(self.start + start, nbytes, advice)
                        self._extents.remove(start, nbytes)
                        self._discarded.append((start, start + nbytes))
                        self.size -= nbytes
