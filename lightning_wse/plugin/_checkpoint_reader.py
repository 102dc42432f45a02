"""Fetches a checkpoint, proves it whole, and opens it without reading its tensors into memory."""

import contextlib
import functools
import os
import pickle
import re
import shutil
import tempfile
import urllib.request
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import lightning.pytorch as pl
import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_wse.formats import _mdl_reader
from lightning_wse.formats._mdl_lightning import from_model_zoo
from lightning_wse.formats._mdl_memory import TensorMemory
from lightning_wse.plugin._checkpoint_mapping import TENSOR_RECORD, ZIP_START, MappedFile, is_mappable
from lightning_wse.streaming import _machine
from lightning_wse.streaming._sizes import MIB

LIGHTNING_VERSION = "pytorch-lightning_version"
# What torch.save wrote before torch 1.6. It has no checksums, and cannot be mapped.
_LEGACY = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
_FOLDER_ATTRIBUTE = 0x10
_PIECE = 4 * MIB

Mapped = MappedFile | TensorMemory


class CheckpointError(RuntimeError, ValueError):
    """A checkpoint that cannot be used. It is bad input, and also what a caller of torch's loaders expects to catch."""

    @classmethod
    def about(cls, path: str | Path, problem: str) -> "CheckpointError":
        return cls(f"Cannot load {str(path)!r}: {problem}")


def fetch(path: str | Path, scratch: Path) -> IO[bytes]:
    """The checkpoint as an open local file. A download has no name, and lies in ``scratch``.

    A torch archive is verified here, and a .mdl file as it is read.
    """
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open_checkpoint(path, scratch))
        _verify(file, path, tensors=True)
        stack.pop_all()
    return file


def read(file: IO[bytes], path: str | Path, scratch: Path, weights_only: bool | None) -> tuple[Any, Mapped | None]:
    """What a file from ``fetch`` holds, and the mapping that its tensors view, unless it cannot be mapped."""
    if _mdl_reader.is_hdf5(file):
        return _read_mdl(file, path, scratch, outline=False)
    with _unpickling(file, path):
        mappable = is_mappable(file)
    mapped = MappedFile(file, scratch) if mappable else None
    with _unpickling(file, path):
        if mapped is None:
            return torch.load(file, "cpu", weights_only=weights_only is not False, mmap=False), None
        return mapped.load(file, weights_only is not False), mapped


def read_outline(path: str, weights_only: bool | None) -> dict[str, Any]:
    """A local checkpoint with its large tensors on the meta device. Their data is neither read nor verified."""
    with _open_local(path, path) as file:
        if _mdl_reader.is_hdf5(file):
            return check_kind(_read_mdl(file, path, _machine.default_folder(), outline=True)[0], path)
        _verify(file, path, tensors=False)
        with _unpickling(file, path):
            checkpoint = torch.load(file, "meta", weights_only=weights_only is not False, mmap=False)
    return check_kind(checkpoint, path)


def _read_mdl(file: IO[bytes], path: str | Path, scratch: Path, *, outline: bool) -> tuple[Any, TensorMemory]:
    try:
        state, memory = _mdl_reader.read(file, path, scratch, outline=outline)
        return from_model_zoo(state, path), memory
    except ValueError as error:
        raise CheckpointError(str(error)) from None


def check_kind(checkpoint: Any, path: str | Path) -> dict[str, Any]:
    if not isinstance(checkpoint, dict) or not checkpoint.keys() & {"state_dict", LIGHTNING_VERSION}:
        raise not_lightning(path, "state_dict")
    # Lightning migrates the checkpoints of earlier versions, and warns about those of a later minor one.
    found, expected = str(checkpoint.get(LIGHTNING_VERSION, 0)), pl.__version__.partition(".")[0]
    major = found.partition(".")[0]
    if not major.isdecimal() or int(major) > int(expected):
        raise CheckpointError.about(
            path,
            f"it was written by Lightning {found}, and this is Lightning {pl.__version__}, which reads versions up to "
            f"{expected}.x. Load it with the version that wrote it.",
        )
    return checkpoint


def not_lightning(path: str | Path, key: str) -> CheckpointError:
    return CheckpointError.about(
        path,
        f"it is not a Lightning checkpoint, since it has no {key!r}. "
        "If it holds bare weights, give them to the model's load_state_dict instead.",
    )


def open_checkpoint(path: str | Path, scratch: Path) -> IO[bytes]:
    on_web = str(path).startswith(("http://", "https://"))
    filesystem, name = (None, str(path)) if on_web else url_to_fs(str(path))
    if isinstance(filesystem, LocalFileSystem):
        return _open_local(name, path)
    _machine.prepare_folder(scratch)
    with contextlib.ExitStack() as stack:
        spool = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
        try:
            # fsspec's get_file holds many blocks at once, and over HTTP it gives up after five minutes.
            with urllib.request.urlopen(name) if filesystem is None else filesystem.open(name, "rb") as source:
                shutil.copyfileobj(source, spool, _PIECE)
            spool.seek(0)
        except FileNotFoundError:
            raise _not_found(path) from None
        except Exception as error:  # Each remote file system has errors of its own.
            raise OSError(
                f"Cannot download the checkpoint {str(path)!r} into {str(scratch)!r}: {_brief(error)}. "
                "Check the address and the connection, and that memoryx_dir has room for the file."
            ) from error
        stack.pop_all()
    return spool


def _open_local(name: str, path: str | Path) -> IO[bytes]:
    try:
        return open(name, "rb")
    except FileNotFoundError:
        raise _not_found(path) from None
    except IsADirectoryError:
        raise CheckpointError.about(
            path, "it is a folder. Name a .ckpt or .mdl file. A sharded checkpoint must be consolidated into one first."
        ) from None


def _not_found(path: str | Path) -> FileNotFoundError:
    link = f", a link to {os.readlink(path)}" if os.path.islink(path) else ""
    return FileNotFoundError(f"Checkpoint file not found: {path}{link}")


def _verify(file: IO[bytes], path: str | Path, *, tensors: bool) -> None:
    """``torch.load`` does not look at the checksums that ``torch.save`` writes."""
    start = file.read(len(_LEGACY))
    if start == _LEGACY or _mdl_reader.is_hdf5(file):
        return
    if not start:
        raise _damaged(path, "it is empty")
    if not start.startswith(ZIP_START):
        raise CheckpointError.about(
            path, f"it starts with {start!r}, so it is damaged or not a checkpoint. Name a file that a Trainer saved."
        )
    try:
        archive = zipfile.ZipFile(file)
    except Exception as error:
        raise _damaged(path, "it is cut short or damaged: its table of contents is unreadable") from error
    records = archive.infolist()
    if not any(record.filename.endswith("/data.pkl") for record in records):
        raise CheckpointError.about(
            path, "it is a zip archive, but damaged or not a checkpoint. If a checkpoint is packed in it, unpack it."
        )
    if not any(record.CRC for record in records):
        return  # Saved with torch's checksums turned off.
    for record in records:
        if tensors or not TENSOR_RECORD.fullmatch(record.filename):
            try:
                with archive.open(record) as stream:
                    size = sum(map(len, iter(functools.partial(stream.read, _PIECE), b"")))
                # torch would hand out uninitialised memory for a record that claims to be a folder.
                if size != record.file_size or (size and record.external_attr & _FOLDER_ATTRIBUTE):
                    raise zipfile.BadZipFile(f"Bad header for file {record.filename!r}")
            except Exception as error:  # A changed header can raise nearly anything.
                raise _damaged(path, f"it is damaged ({_brief(error)})") from error


def _damaged(path: str | Path, problem: str) -> CheckpointError:
    return CheckpointError.about(path, f"{problem}. Nothing was loaded. Copy it again, or use an earlier checkpoint.")


@contextlib.contextmanager
def _unpickling(file: IO[bytes], path: str | Path) -> Iterator[None]:
    file.seek(0)
    try:
        yield
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "Weights only load failed" in str(error):
            found = re.search(r"GLOBAL (\S+)", str(error))
            raise CheckpointError.about(
                path,
                f"it holds Python objects{f', such as {found[1]}' if found else ''}, and loading them can run code. "
                "If you trust the file, pass weights_only=False (on the command line, --weights_only=false).",
            ) from error
        raise CheckpointError.about(
            path,
            f"torch {torch.__version__} cannot read it ({_brief(error)}). "
            "It may be damaged, or need packages or versions that are not installed here.",
        ) from error


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}"
