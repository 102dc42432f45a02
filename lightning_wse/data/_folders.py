"""Folders that hold a file for each sample."""

import hashlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path


def visible(folder: Path, layout: str) -> list[os.DirEntry[str]]:
    """By name, and without hidden files. ``layout`` tells the user what is expected."""
    try:
        with os.scandir(folder) as entries:
            return sorted((each for each in entries if not each.name.startswith(".")), key=lambda each: each.name)
    except OSError as error:
        raise type(error)(f"data_dir: {folder} cannot be listed: {error.strerror}. The layout is {layout}.") from None


def names_in(folder: Path, suffixes: Collection[str], layout: str) -> list[str]:
    return [each.name for each in visible(folder, layout) if os.path.splitext(each.name)[1].lower() in suffixes]


def digest(names: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(names))).hexdigest()[:16]
