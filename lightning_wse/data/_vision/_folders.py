"""Finds the images of a data set that has a folder for each class."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from lightning_wse.data._folders import subfolders, visible
from lightning_wse.data._vision._images import SUFFIXES

_LAYOUT = "<data_dir>/<split>/<class>/<image>"


def labelled_images(root: Path, split: str, num_classes: int) -> tuple[list[str], list[int]]:
    """The paths under ``root / split`` and their labels, in order of name."""
    folder = root / split
    if not folder.is_dir():
        raise FileNotFoundError(
            f"data_dir: there is no folder {folder}. Images go in <data_dir>/{split}/<class>/; unpack any archive."
        )
    for loose in (each for each in visible(folder, _LAYOUT) if each.is_file() and _is_image(each.name)):
        raise ValueError(f"data_dir: {loose.path} has no class. Move each image into {folder}/<class>/.")
    # Were each split numbered alone, a class that one of them lacks would shift its other labels.
    source = root / "train" if (root / "train").is_dir() and subfolders(root / "train", _LAYOUT) else folder
    numbers = {name: number for number, name in enumerate(subfolders(source, _LAYOUT))}
    paths, labels, others = [], [], []
    for name in subfolders(folder, _LAYOUT):
        if name not in numbers:
            raise ValueError(f"data_dir: {folder / name} is not a class of {source}. Rename it, or add it there.")
        if numbers[name] >= num_classes:
            raise ValueError(
                f"data_dir: {folder / name} has the label {numbers[name]}, but num_classes is {num_classes}. "
                f"Set it, in the model too, to {len(numbers)}, the number of folders in {source}."
            )
        for path in _files(folder / name, name):
            if _is_image(path):
                paths.append(path)
                labels.append(numbers[name])
            else:
                others.append(path)
    if not paths:
        raise ValueError(f"data_dir: {folder} has no folder with images in it ({', '.join(sorted(SUFFIXES))}).")
    if others:
        message = f"Files with no image's suffix are left out: {len(others):,}, such as {folder / others[0]}."
        warnings.warn(message, stacklevel=2)
    return paths, labels


def _files(folder: str | Path, name: str) -> Iterator[str]:
    for each in visible(folder, _LAYOUT):
        path = f"{name}/{each.name}"
        yield from _files(each.path, path) if each.is_dir() else [path]


def _is_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES
