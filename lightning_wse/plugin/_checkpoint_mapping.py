"""A checkpoint's file as memory that costs nothing until it is read."""

import errno
import mmap
import os
import re
import shutil
import struct
import sys
import tempfile
import weakref
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from lightning_wse.streaming import _libc, _machine, _torch
from lightning_wse.streaming._sizes import KIB, format_size
from lightning_wse.streaming._store import lack_of_room
from lightning_wse.streaming._tensors import Layout, address_of, as_bytes, is_plain, tensors_in

ZIP_START = b"PK\x03\x04"
TENSOR_RECORD = re.compile(r"[^/]*/data/.+")
_SPAN = struct.Struct("<QQ")  # The offset and size of a record's data.
# Step counts, scores and random states are kept by whoever loads them, and must not keep the file mapped.
_SMALLEST_MAPPED = 16 * KIB


def is_mappable(file: IO[bytes]) -> bool:
    """Whether the tensors lie in the file as they must in memory. They do in whatever a recent torch wrote here."""
    if os.pread(file.fileno(), len(ZIP_START), 0) != ZIP_START:
        return False
    return all(
        record.compress_type == zipfile.ZIP_STORED
        and not (TENSOR_RECORD.fullmatch(record.filename) and _offset(file, record) % 16)
        and not (record.filename.endswith("/byteorder") and _content(file, record) != sys.byteorder.encode())
        for record in zipfile.ZipFile(file).infolist()
    )


class MappedFile:
    """Its tensors can be edited, and the file never changes. The mapping lasts as long as any of them."""

    def __init__(self, file: IO[bytes], scratch: Path) -> None:
        try:
            memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _libc.MAP_NORESERVE)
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

    def load(self, file: IO[bytes], weights_only: bool) -> Any:
        """Unpickle the checkpoint. From then on, only its tensors keep the file mapped.

        torch's own mapping reserves memory for the whole file, so the kernel refuses one larger than RAM. torch maps
        a small stand-in instead, in which each tensor's record only tells where the real one is.
        """
        with open(os.memfd_create("checkpoint"), "wb") as stand_in:
            with zipfile.ZipFile(stand_in, "w") as archive:
                for record in zipfile.ZipFile(file).infolist():
                    if TENSOR_RECORD.fullmatch(record.filename) and record.file_size >= _SPAN.size:
                        archive.writestr(record.filename, _SPAN.pack(_offset(file, record), record.file_size))
                    # This record would let torch calculate offsets from sizes.
                    elif not record.filename.endswith("/.format_version"):
                        archive.writestr(record.filename, _content(file, record))
            stand_in.flush()
            alias = f"/proc/self/fd/{stand_in.fileno()}"
            checkpoint = torch.load(alias, self._real_storage, weights_only=weights_only, mmap=True)
        self._tensors = [weakref.ref(tensor) for tensor in tensors_in(checkpoint) if self._holds(tensor)]
        self._owned = None
        return checkpoint

    def _real_storage(self, storage: Any, location: str) -> Any:
        with _torch.unobserved():
            if storage.nbytes() >= _SPAN.size:
                offset, nbytes = _SPAN.unpack(bytes(as_bytes(storage)[: _SPAN.size].tolist()))
                storage = torch.frombuffer(
                    self._owned, dtype=torch.uint8, offset=offset, count=nbytes
                ).untyped_storage()
            return storage.clone() if storage.nbytes() < _SMALLEST_MAPPED else storage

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


def _offset(file: IO[bytes], record: zipfile.ZipInfo) -> int:
    """A record's header is 30 bytes that end with the lengths of the two fields between it and the data."""
    lengths = struct.unpack("<HH", os.pread(file.fileno(), 4, record.header_offset + 26))
    return record.header_offset + 30 + sum(lengths)


def _content(file: IO[bytes], record: zipfile.ZipInfo) -> bytes:
    # zipfile would refuse a record that was saved without a checksum.
    file.seek(_offset(file, record))
    return file.read(record.file_size)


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
