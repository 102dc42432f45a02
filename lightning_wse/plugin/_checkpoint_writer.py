"""Streams a checkpoint to a file that appears whole or not at all."""

import contextlib
import errno
import functools
import posixpath
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, cast

import torch
from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_wse._atomic import atomic_write, is_abandoned, partial_name
from lightning_wse.streaming._sizes import MIB, format_size
from lightning_wse.streaming._tensors import is_plain, tensors_in

_PIECE = 8 * MIB
# This process's failed uploads. What broke one may also have kept it from being removed.
_failed_uploads: set[str] = set()


def write_checkpoint(checkpoint: dict[str, Any], path: str | Path, *, follow_link: bool = True) -> None:
    write_file(checkpoint, path, functools.partial(_serialize, checkpoint), follow_link=follow_link)


def write_file(
    checkpoint: dict[str, Any], path: str | Path, serialize: Callable[[IO[bytes]], None], *, follow_link: bool
) -> None:
    filesystem, name = url_to_fs(str(path))
    local = isinstance(filesystem, LocalFileSystem)
    try:
        with atomic_write(Path(name), follow_link=follow_link) if local else _upload(filesystem, name) as file:
            serialize(file)
    except _UnpicklableError as error:
        raise error.args[0] from None
    except Exception as error:  # Each remote file system has errors of its own.
        raise _failure(checkpoint, path, Path(name) if local else None, error) from error


class _UnpicklableError(Exception):
    """Carries an error that lies in what is saved, past the handling of errors that lie in where it is saved."""


class _Sink:
    """What ``torch.save`` writes to. It would turn a full disk or a Ctrl-C into an error about its own position."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.error: BaseException | None = None

    def write(self, data: memoryview) -> int:
        # After a failure torch still writes the end of its archive, from a destructor if need be.
        if self.error is None:
            try:
                # A remote file copies all that it is given into its buffer.
                for start in range(0, len(data), _PIECE):
                    self._file.write(data[start : start + _PIECE])
            except BaseException as error:
                self.error = error
                raise
        return len(data)

    def flush(self) -> None:
        """The file's owner flushes it."""


def _serialize(checkpoint: dict[str, Any], file: IO[bytes]) -> None:
    sink = _Sink(file)
    checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(checkpoint, cast(IO[bytes], sink))
    except Exception as error:
        if sink.error is None:
            raise _UnpicklableError(error) from None
    finally:
        torch.serialization.set_crc32_options(checksums)
    if sink.error is not None:
        raise sink.error


@contextlib.contextmanager
def _upload(filesystem: AbstractFileSystem, name: str) -> Iterator[IO[bytes]]:
    """Under another name first: many file systems write in place, or publish whatever a failed upload has sent."""
    folder = posixpath.dirname(name)
    if folder:
        filesystem.makedirs(folder, exist_ok=True)
    _remove_abandoned(filesystem, folder)
    partial = posixpath.join(folder, partial_name())
    try:
        with filesystem.open(partial, "wb") as file:
            yield file
        filesystem.mv(partial, name)
    except BaseException:
        _failed_uploads.add(posixpath.basename(partial))
        _remove_abandoned(filesystem, folder)
        raise


def _remove_abandoned(filesystem: AbstractFileSystem, folder: str) -> None:
    # Tidying must not fail a save where listing or deleting is not allowed.
    with contextlib.suppress(Exception):
        filesystem.invalidate_cache(folder)
        # Some file systems list whole paths, and some only names.
        for name in map(posixpath.basename, filesystem.ls(folder, detail=False)):
            entry = posixpath.join(folder, name)
            with contextlib.suppress(Exception):
                if name in _failed_uploads or is_abandoned(name, functools.partial(_modified, filesystem, entry)):
                    filesystem.rm(entry)


def _modified(filesystem: AbstractFileSystem, path: str) -> float:
    return filesystem.modified(path).timestamp()


def _failure(checkpoint: dict[str, Any], path: str | Path, local: Path | None, error: Exception) -> OSError:
    storages = {tensor.untyped_storage() for tensor in tensors_in(checkpoint) if is_plain(tensor)}
    size = format_size(sum(storage.nbytes() for storage in storages))
    code = error.errno if isinstance(error, OSError) else None
    reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {str(error).rstrip('.')}"
    if code in (errno.ENOSPC, errno.EDQUOT):
        if local is not None:
            with contextlib.suppress(OSError):
                reason += f", with {format_size(shutil.disk_usage(local.resolve().parent).free)} free"
        advice = "Free some space or save to another disk: a save needs room for the new file beside the old one."
    elif code == errno.EFBIG:
        advice = "Raise the limit on a file's size (`ulimit -f`), or save to another file system."
    else:
        advice = "Check that the path names a file that you can reach and write, or save elsewhere."
    message = f"Cannot save the checkpoint {str(path)!r} of {size}: {reason}. Earlier checkpoints are intact. {advice}"
    return OSError(message) if code is None else OSError(code, message)
