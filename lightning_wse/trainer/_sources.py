"""The checkpoints that a call names by a path or a glob."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from types import EllipsisType
from typing import Any

Source = str | os.PathLike | None


def check_exists(ckpt_path: Source | EllipsisType) -> None:
    if ckpt_path is not None and ckpt_path is not ... and not os.path.isfile(ckpt_path):
        raise FileNotFoundError(f"ckpt_path: there is no checkpoint at {os.fspath(ckpt_path)}.")


def matching(patterns: Source | Sequence[Source]) -> list[Source]:
    """The checkpoints that some paths or globs name. Those of one glob come in the order of their numbers."""
    paths: list[Source] = []
    for pattern in [patterns] if patterns is None or isinstance(patterns, (str, os.PathLike)) else patterns:
        if pattern is None or os.path.isfile(pattern):
            paths.append(pattern)
            continue
        folder, name = os.path.split(pattern)
        found = sorted(map(Path, glob.glob(os.path.join(glob.escape(folder), name))), key=_by_number)
        if not found:
            raise FileNotFoundError(f"ckpt_paths: no checkpoint matches {os.fspath(pattern)!r}.")
        paths += found
    return paths


def _by_number(path: Path) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.name))]
