"""Reads a .mdl file a piece at a time, without unpickling and without opening any other file."""

import contextlib
import errno
import math
import os
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import h5py
import hdf5plugin  # noqa: F401 (it gives HDF5 the LZ4 filter of Cerebras's files)
import numpy as np
import torch

from lightning_wse.formats import _mdl_spec
from lightning_wse.formats._hdf5_files import Source
from lightning_wse.formats._mdl_layout import (
    CHECKSUMS_KEY,
    DTYPES,
    ORIGINAL,
    PIECE,
    TYPE,
    VERSION,
    VERSION_KEY,
    bytes_of,
    pieces,
)
from lightning_wse.formats._mdl_memory import Place, TensorMemory
from lightning_wse.formats._pickled import as_data
from lightning_wse.streaming import _machine, _torch
from lightning_wse.streaming._errors import MemoryXError

HDF5_START = b"\x89HDF\r\n\x1a\n"
# Step counts, scores and random states are kept by whoever loads them, and must not keep the file mapped.
_SMALLEST_MAPPED = 16 * 2**10
# Well above what LZ4 and gzip can reach.
_MOST_COMPRESSED = 10_000
_TENSORS = ("TorchTensorH5Type", "StoredTensorH5Type")
_CONSTANTS = ("DeferredFullTensor", "FullTensorH5Type")
_REFERENCES = ("DeferredH5Tensor", "DeferredFileTensor", "StoredApplianceTensorH5Type")
_ADVICE = "Copy it again, or use an earlier checkpoint"


def load_mdl(path: str | os.PathLike[str], *, entries: Collection[str] | None = None) -> dict[Any, Any]:
    """Read a Cerebras checkpoint. A file that is damaged or is not one is a ValueError.

    Large tensors are mapped from the disk, so the file may be larger than RAM. Editing them never changes the file.
    While they are in use it may be deleted or replaced by a rename, but not overwritten in place.

    Args:
        path: A local file.
        entries: The top-level entries to read, of those that the file has. All by default.
    """
    if isinstance(entries, str):
        raise ValueError(f"entries is the string {entries!r}. Give a list of names, such as [{entries!r}].")
    with open_mdl(path) as file:
        return read(file, path, _machine.default_folder(), entries=entries)[0]


def open_mdl(path: str | os.PathLike[str]) -> IO[bytes]:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"Cannot load {str(path)!r}: it is a folder or a device. Name a .mdl file.")
    return open(path, "rb")


def is_hdf5(file: IO[bytes]) -> bool:
    return os.pread(file.fileno(), len(HDF5_START), 0) == HDF5_START


class _RefusedError(Exception):
    """What is wrong with the file, and what to do."""


def read(
    file: IO[bytes],
    path: str | os.PathLike[str],
    scratch: Path,
    *,
    entries: Collection[str] | None = None,
    outline: bool = False,
) -> tuple[dict[Any, Any], TensorMemory]:
    """The state and the memory of its tensors. In an ``outline``, large tensors are on the meta device and unread."""
    try:
        if not is_hdf5(file):
            start = os.pread(file.fileno(), 8, 0)
            found = f"it starts with {start!r}" if start else "it is empty"
            raise _RefusedError(f"{found}, so it is damaged or not a .mdl checkpoint, which is an HDF5 file")
        memory = TensorMemory(file, scratch)
        # The cache is for a row of a tensor's chunks, which neighbouring pieces share.
        with contextlib.closing(memory), _torch.unobserved(), h5py.File(Source(file), "r", rdcc_nbytes=8 * PIECE) as h5:
            return _Reader(h5, file, memory, outline).state(entries), memory
    except _RefusedError as error:
        raise ValueError(f"Cannot load {str(path)!r}: {error}.") from None
    except MemoryXError:
        raise
    except Exception as error:  # A changed record can raise nearly anything.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise ValueError(
                f"Cannot load {str(path)!r}: its tensors cannot be unpacked in {str(scratch)!r} ({error.strerror}). "
                "Free some space, or set memoryx_dir or TMPDIR to a larger disk."
            ) from None
        reason = " ".join(str(error).split())[:160]
        raise ValueError(f"Cannot load {str(path)!r}: it is cut short or damaged ({reason}). {_ADVICE}.") from error


class _Reader:
    def __init__(self, h5: h5py.File, file: IO[bytes], memory: TensorMemory, outline: bool) -> None:
        self._h5, self._file, self._memory, self._outline = h5, file, memory, outline
        # The leaf that is being read, and the checksum of its bytes so far. None if they are left unread.
        self._entry = ""
        self._checksum: int | None = 0

    def state(self, entries: Collection[str] | None) -> dict[Any, Any]:
        root, checksums = self._contents()
        leaves = {}
        for index, keys in enumerate(_mdl_spec.leaves_of(root), start=1):
            if entries is None or keys[0] in entries:
                self._entry, self._checksum = _mdl_spec.dotted(keys)[:200], 0
                leaves[keys] = self._value(self._dataset(_mdl_spec.dataset_name(keys)))
                if checksums is not None and self._checksum not in (None, checksums[index]):
                    raise self._damaged("does not match its checksum")
        leaves = {keys: self._memory.tensor(each) if isinstance(each, Place) else each for keys, each in leaves.items()}
        wanted = {key: child for key, child in root.children.items() if entries is None or key in entries}
        return _mdl_spec.unflatten(_mdl_spec.Node(root.kind, wanted), leaves)

    def _contents(self) -> tuple[_mdl_spec.Node, list[int] | None]:
        attributes = self._h5.attrs
        if "__spec__" not in attributes:
            raise _RefusedError("it is an HDF5 file, but not a .mdl checkpoint: it has no attribute `__spec__`")
        version = attributes[VERSION_KEY] if VERSION_KEY in attributes else None  # noqa: SIM401 (get hides damage)
        if version not in (None, VERSION):
            raise _RefusedError(f"it has format {version}, and this release reads {VERSION}. Upgrade lightning-wse")
        checksums = None if version is None else attributes[CHECKSUMS_KEY].tolist()
        try:
            spec = bytes.fromhex(attributes["__spec__"])
            if checksums is not None and checksums[0] != zlib.crc32(spec):
                raise ValueError("it does not match its checksum")
            return _mdl_spec.decode(spec), checksums
        except ValueError as error:
            raise _RefusedError(f"its list of entries, `__spec__`, is damaged: {error}. {_ADVICE}") from None

    def _damaged(self, problem: str) -> _RefusedError:
        return _RefusedError(f"it is damaged: {self._entry!r} {problem}. {_ADVICE}")

    def _elsewhere(self) -> _RefusedError:
        return _RefusedError(
            f"{self._entry!r} refers to data elsewhere, and such references are never followed. "
            "Load the checkpoint with the software that wrote it, and save it whole"
        )

    def _dataset(self, name: str) -> h5py.Dataset:
        links = self._h5.id.links
        if not links.exists(name.encode()):
            raise self._damaged("is missing")
        if links.get_info(name.encode()).type != h5py.h5l.TYPE_HARD:
            raise self._elsewhere()
        dataset = self._h5[name]
        if dataset.is_virtual or dataset.external:
            raise self._elsewhere()
        return dataset

    def _value(self, dataset: h5py.Dataset) -> Any:
        attributes = dict(dataset.attrs.items())
        if attributes.get(TYPE) == "DeferredH5Tensor" and attributes.get("link_to_self"):
            name = quote(attributes["key"], safe="%")
            attributes = dict((dataset := self._dataset(name)).attrs.items())
        kind, original = attributes.get(TYPE), attributes.get(ORIGINAL)
        if kind in _TENSORS or kind in _CONSTANTS:
            return self._tensor(dataset, attributes)
        if kind == "NoneH5Type":
            return None
        if kind in ("StringH5Type", "ObjectH5Type"):
            text = attributes["string_value" if kind == "StringH5Type" else "object_value"]
            self._checksum = zlib.crc32(text.encode())
            if kind == "ObjectH5Type":
                return as_data(bytes.fromhex(text), self._entry)
            return int(text, 16) if original == "int" else text
        if kind in _REFERENCES:
            raise self._elsewhere()
        if kind not in ("ScalarH5Type", "NumpyArrayH5Type"):
            raise self._damaged(f"has the unknown type {str(kind)[:40]!r}")
        array = np.frombuffer(bytearray().join(self._data(dataset)), dataset.dtype).reshape(dataset.shape)
        if kind == "ScalarH5Type":
            return {None: array.item(), "numpy": array[()]}[original]
        if original in ("bytes", "str"):
            return array.tobytes() if original == "bytes" else array.tobytes().decode(errors="surrogatepass")
        return array if original is None else array.view(original)[..., 0]

    def _tensor(self, dataset: h5py.Dataset, attributes: dict[str, Any]) -> torch.Tensor | Place:
        dtype = torch.from_numpy(np.empty(0, dataset.dtype)).dtype
        if attributes.get("is_bfloat16") or ORIGINAL in attributes:
            dtype = DTYPES[attributes.get(ORIGINAL, "bfloat16")]
        constant = attributes[TYPE] in _CONSTANTS
        shape = tuple(map(int, attributes["shape"] if constant else dataset.shape))
        nbytes = math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0 or not (constant or dtype.itemsize == dataset.dtype.itemsize):
            raise self._damaged("has an impossible shape or dtype")
        if self._outline and nbytes >= _SMALLEST_MAPPED:
            self._checksum = None
            return torch.empty(shape, dtype=dtype, device="meta")
        data = _repeated(attributes["fill_value"].item(), dtype, nbytes) if constant else self._data(dataset)
        if nbytes < _SMALLEST_MAPPED:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            if content := bytearray().join(data):
                tensor.view(-1).view(torch.uint8).copy_(torch.frombuffer(content, dtype=torch.uint8))
            return tensor
        offset = None if constant else dataset.id.get_offset()
        if offset is None or offset % 16 or not self._memory.maps_file:
            return Place(True, self._memory.spool(data, nbytes), dtype, shape, nbytes)
        for _ in data:  # Only to check it.
            pass
        return Place(False, offset, dtype, shape, nbytes)

    def _data(self, dataset: h5py.Dataset) -> Iterator[memoryview]:
        """The dataset's bytes in order, counted into the checksum."""
        if dataset.dtype.kind not in "biufc" or dataset.nbytes > dataset.id.get_storage_size() * _MOST_COMPRESSED:
            raise self._damaged("does not hold the numbers that it claims")
        offset, nbytes = dataset.id.get_offset(), dataset.nbytes
        if offset is None:
            parts = (bytes_of(dataset[index]) for index in pieces(dataset.shape, dataset.dtype.itemsize))
        elif offset + nbytes > os.fstat(self._file.fileno()).st_size:
            raise self._damaged("is cut short")
        else:
            parts = (
                memoryview(os.pread(self._file.fileno(), min(PIECE, nbytes - start), offset + start))
                for start in range(0, nbytes, PIECE)
            )
        for part in parts:
            self._checksum = zlib.crc32(part, self._checksum or 0)
            yield part


def _repeated(value: float, dtype: torch.dtype, nbytes: int) -> Iterator[memoryview]:
    piece = torch.full((min(nbytes, PIECE) // dtype.itemsize,), value, dtype=dtype, device="cpu")
    for start in range(0, nbytes, PIECE):
        yield piece.view(torch.uint8).numpy().data[: nbytes - start]
