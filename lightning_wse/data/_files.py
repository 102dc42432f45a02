"""Finding, checking and writing HDF5 token files."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from lightning_wse._atomic import atomic_write

# Marks the files that this package writes. Model Zoo's own have no version.
VERSION_ATTRIBUTE = "lightning_wse_format"
FORMAT_VERSION = 1
PARAMS = "data_params.json"
# Where preprocessing works, inside its output folder, and its marker there while it moves the files out.
UNFINISHED, PUBLISHING = ".unfinished", "publishing"

_LAYOUTS = "integers of shape [samples, 3 or 5, length] (sample layout) or [tokens] (corpus layout)"
_Rows = tuple[int, ...] | None


class TokenFile(NamedTuple):
    path: Path
    shape: tuple[int, ...]


def scan(
    folders: Sequence[Path], sort_files: bool, key: str, rows: _Rows = None, name: str = "data"
) -> list[TokenFile]:
    """Every `*.h5` directly inside the folders, checked to be readable and of one layout.

    ``rows`` is the numbers of rows that a sample may have, where it is not a decoder's. ``name`` is the dataset.
    """
    paths = [path for folder in folders for path in list_files(folder, key)]
    files = [
        TokenFile(path, _read_shape(path, rows, name)) for path in (sorted(paths, key=str) if sort_files else paths)
    ]
    check_alike(files)
    for folder in dict.fromkeys(folders):
        _check_own(folder, sum(shape[0] for path, shape in set(files) if path.parent == folder), key)
    return files


def _check_own(folder: Path, samples: int, key: str) -> None:
    """What `preprocess` wrote, against its own account of it."""
    try:
        params = read_params(folder)
        own, written = params["lightning_wse"], params["post-process"]["n_examples"]
    except (ValueError, LookupError, TypeError):
        return
    if own and samples < written:
        raise ValueError(
            f"{key} {folder} has {samples:,} of the {written:,} samples that were written there. Copy or prepare it "
            f"again or, if you moved files on purpose, remove its {PARAMS}."
        )
    if params.get("processing", {}).get("inverted_mask"):
        raise ValueError(f"{key} {folder} has an inverted mask, which would put the loss on prompts and padding.")


def is_whole(folder: Path) -> bool:
    """Whether `preprocess` has finished there, and all its samples are still there."""
    try:
        written = read_params(folder)["post-process"]["n_examples"]
        counts = []
        for path in list_files(folder, ""):
            with h5py.File(path, "r") as file:
                counts.append(file.attrs["n_examples"])
    except (OSError, ValueError, LookupError):
        return False
    return bool(sum(counts) == written)


def check_alike(files: Sequence[TokenFile]) -> None:
    for file in files:
        if file.shape[1:] != files[0].shape[1:]:
            raise ValueError(
                f"{file.path} holds data of shape {list(file.shape)}, but {files[0].path} holds "
                f"{list(files[0].shape)}. Files that are read together may differ only in their first "
                "dimension: move one of the two elsewhere."
            )


def unreadable(path: Path, error: OSError) -> OSError:
    return OSError(f"Cannot read {path} as HDF5: {error}. If it is damaged or cut short, copy or prepare it again.")


def read_params(folder: Path) -> dict[str, Any]:
    """Empty if the folder has none."""
    path = folder / PARAMS
    try:
        params = json.loads(path.read_bytes()) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}. Mend or remove it.") from None
    return params if isinstance(params, dict) else {}


def write_samples(path: Path, samples: np.ndarray) -> None:
    """Writes a sample-layout file, which appears whole or not at all."""
    with atomic_write(path) as stream, h5py.File(stream, "w") as file:
        file.create_dataset("data", data=samples, dtype="<i4")
        file.attrs.update({"n_examples": len(samples), VERSION_ATTRIBUTE: FORMAT_VERSION})


def list_files(folder: Path, key: str) -> list[Path]:
    if not folder.exists():
        raise FileNotFoundError(f"{key} {folder} does not exist. Point it at a folder of .h5 files.")
    if not folder.is_dir():
        raise NotADirectoryError(f"{key} {folder} is a file. Point it at the folder that holds the .h5 files.")
    entries = sorted(folder.iterdir())
    paths = [path for path in entries if path.suffix == ".h5" and not path.name.startswith(".")]
    if (folder / UNFINISHED / PUBLISHING).exists() or (not paths and (folder / UNFINISHED).exists()):
        raise FileNotFoundError(f"{key} {folder} is not complete. Let `preprocess` finish, or run it again to go on.")
    if not paths:
        found = ", ".join([path.name for path in entries[:5]] + ["..."] * (len(entries) > 5)) or "nothing"
        raise FileNotFoundError(
            f"{key} {folder} has no .h5 files; it holds {found}. "
            "Subfolders are not searched: name the folder that holds the files."
        )
    return paths


def _read_shape(path: Path, rows: _Rows = None, name: str = "data") -> tuple[int, ...]:
    layouts = f"integers of shape [samples, {' or '.join(map(str, rows))}, length]" if rows else _LAYOUTS
    try:
        with h5py.File(path, "r") as file:
            version = file.attrs.get(VERSION_ATTRIBUTE, FORMAT_VERSION)
            if not np.array_equal(version, FORMAT_VERSION):
                raise ValueError(
                    f"{path} has format version {version}, and this lightning_wse reads version {FORMAT_VERSION}. "
                    "Upgrade lightning_wse, or prepare the data again."
                )
            data = file.get(name)
            if not isinstance(data, h5py.Dataset):
                raise ValueError(f"{path} has no dataset {name!r}, only {list(file)[:5]}. It must hold {layouts}.")
            shape: tuple[int, ...] = data.shape or ()
            if data.dtype.kind not in "iu" or not _is_layout(shape, rows):
                raise ValueError(f"{name!r} in {path} is {data.dtype} of shape {list(shape)}. It must hold {layouts}.")
            if shape[0]:
                data[-1]  # A compression filter that is not installed shows only on reading.
            return shape
    except OSError as error:
        raise unreadable(path, error) from None


def _is_layout(shape: tuple[int, ...], rows: _Rows) -> bool:
    return (len(shape) == 1 and not rows) or (len(shape) == 3 and shape[1] in (rows or (3, 5)) and shape[2] > 0)
