"""NumPy's files, read as numbers and never unpickled."""

import os
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

# For an array in an archive, which is unpacked whole.
_LARGEST = 2**30
_DAMAGE = (
    ValueError,
    TypeError,
    EOFError,
    SyntaxError,
    OverflowError,
    MemoryError,
    RuntimeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_npy(path: Path) -> np.ndarray:
    """Mapped, so that only the part in use is read."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, *_DAMAGE) as error:
        raise _unreadable(path, "save", error) from None
    return _numeric(np.asarray(array), os.fspath(path))


def read_npz(path: Path, *names: str) -> list[np.ndarray]:
    """Other arrays of the archive are not touched."""
    try:
        with zipfile.ZipFile(path) as archive:
            arrays = [_member(archive, name) for name in names]
    except (OSError, *_DAMAGE) as error:
        raise _unreadable(path, "savez", error) from None
    return [_numeric(array, f"{name} in {path}") for name, array in zip(names, arrays, strict=True)]


def _member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    if f"{name}.npy" not in archive.namelist():
        found = [each.removesuffix(".npy") for each in archive.namelist()[:10]]
        raise ValueError(f"it has no array {name!r}, only {found}")
    if (size := archive.getinfo(f"{name}.npy").file_size) > _LARGEST:
        raise ValueError(f"{name} has {size:,} bytes, and the limit is {_LARGEST:,}")
    with archive.open(f"{name}.npy") as stream:
        return np.lib.format.read_array(stream, allow_pickle=False)


def _unreadable(path: Path, function: str, error: Exception) -> Exception:
    if isinstance(error, OSError):
        return OSError(f"{path} cannot be read: {error.strerror or error}. Restore it.")
    return ValueError(f"{path} cannot be read: {error!s:.200}. Write it with numpy.{function}, from arrays of numbers.")


def _numeric(array: np.ndarray, where: str) -> np.ndarray:
    if array.dtype.kind not in "biuf" or not array.size:
        raise ValueError(f"{where} holds {array.dtype} of shape {list(array.shape)}. It must hold real numbers.")
    return array
