"""Folders that hold a file for each sample."""

import hashlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path

_LEFTOVERS = ("__MACOSX", "Thumbs.db", "desktop.ini")


def visible(folder: str | Path, layout: str) -> list[os.DirEntry[str]]:
    """By name, and without what file managers and archivers leave behind. ``layout`` is for the message."""
    try:
        with os.scandir(folder) as entries:
            kept = (each for each in entries if each.name[0] != "." and each.name not in _LEFTOVERS)
            return sorted(kept, key=lambda each: each.name)
    except OSError as error:
        raise type(error)(f"data_dir: {folder} cannot be listed: {error.strerror}. The layout is {layout}.") from None


def names_in(folder: Path, suffixes: Collection[str], layout: str) -> list[str]:
    return [each.name for each in visible(folder, layout) if os.path.splitext(each.name)[1].lower() in suffixes]


def subfolders(folder: Path, layout: str) -> list[str]:
    return [each.name for each in visible(folder, layout) if each.is_dir()]


def digest(names: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(names))).hexdigest()[:16]
