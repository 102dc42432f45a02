"""Where the lines of a corpus start and how many tokens they have, kept between runs in the user's cache."""

import hashlib
import os
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightning_wse._atomic import atomic_write

# An entry of another version is made again, so raise this whenever lines are counted in another way.
_VERSION = 1


class LineIndex(NamedTuple):
    starts: np.ndarray  # In bytes.
    lengths: np.ndarray  # In tokens.
    filled: int  # Lines that are not blank.
    checksum: int
    has_lists: bool


class IndexCache:
    """One file for each list of paths. It counts while they have the sizes and times that they have now."""

    def __init__(self, paths: Sequence[Path]) -> None:
        name = hashlib.sha256(b"\0".join(map(os.fsencode, paths))).hexdigest()[:32]
        root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        self._path = root / "lightning_wse" / f"lines-{name}.npz"
        self._stamps = np.array([(_VERSION, each.st_size, each.st_mtime_ns) for each in map(os.stat, paths)])

    def load(self) -> list[LineIndex] | None:
        try:
            with self._path.open("rb") as file, np.load(file, allow_pickle=False) as saved:
                if not np.array_equal(saved["stamps"], self._stamps):
                    return None
                files = saved["files"]
                starts, lengths = (np.split(saved[name], files[:-1, 0].cumsum()) for name in ("starts", "lengths"))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None
        return [
            LineIndex(starts[at], lengths[at], filled, checksum, bool(has_lists))
            for at, (_, filled, checksum, has_lists) in enumerate(files.tolist())
        ]

    def save(self, indices: Sequence[LineIndex]) -> None:
        files = np.array([(len(each.starts), each.filled, each.checksum, each.has_lists) for each in indices])
        starts, lengths = (np.concatenate([each[at] for each in indices]) for at in range(2))
        try:
            with atomic_write(self._path) as file:
                np.savez(file, stamps=self._stamps, files=files, starts=starts, lengths=lengths)
        except OSError as error:
            warnings.warn(
                f"{self._path} cannot be written ({error.strerror}), so the next run reads all of src_data_dir again. "
                "Set XDG_CACHE_HOME to a folder with room.",
                stacklevel=2,
            )
