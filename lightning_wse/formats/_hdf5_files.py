"""Files as HDF5 sees them, which keep from it the two things that it does not survive."""

import io
import os
import struct
from collections.abc import Callable
from typing import IO, Any

_HEAP_START = b"GCOL\x01"
_HEAP_RECORD = struct.Struct("<H6xQ")  # An index and a size. The heap's own header has its size in the same place.


class Sink:
    """HDF5 cannot close a file after a failed write, so it never sees one."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            try:
                return 0 if self.error else getattr(self._file, name)(*arguments)
            except OSError as error:
                self.error = error
                return 0

        if name not in ("read", "readinto", "write", "seek", "tell", "truncate", "flush"):
            raise AttributeError(name)
        return call


class Source(io.FileIO):
    """HDF5 keeps strings in heaps that have no checksum, and reads one with a damaged size for ever."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file.fileno(), closefd=False)

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        count = super().readinto(buffer) or 0
        if count >= _HEAP_RECORD.size and bytes(memoryview(buffer)[: len(_HEAP_START)]) == _HEAP_START:
            self._check_heap(start)
        return count

    def _check_heap(self, start: int) -> None:
        def record(offset: int) -> tuple[int, int]:
            return _HEAP_RECORD.unpack(os.pread(self.fileno(), _HEAP_RECORD.size, offset))

        offset, end = start + _HEAP_RECORD.size, start + record(start)[1]
        while offset + _HEAP_RECORD.size <= end:
            index, size = record(offset)
            # Index 0 is the free space, whose size counts its record.
            step = _HEAP_RECORD.size + size + -size % 8 if index else size
            offset += step
            if step < _HEAP_RECORD.size or offset > end:
                raise OSError("a table of strings is broken")
