"""HDF5 files in which a sample is a row of each of two datasets."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from lightning_wse.data._encoders._batches import out_of_range
from lightning_wse.data._files import TokenFile, check_alike, unreadable
from lightning_wse.data._rows import RowSource
from lightning_wse.data._settings import Subset

# Samples that are checked before the run starts. A fault in a later one shows when that is read.
CHECKED_FIRST = 64


class Record(NamedTuple):
    where: str
    first: np.ndarray
    second: np.ndarray

    def checked(self, name: str, values: np.ndarray, below: int | None) -> np.ndarray:
        if problem := out_of_range(name, values, below):
            raise ValueError(f"{self.where}: {problem}")
        return values.astype(np.int64)


class PairedSource(RowSource):
    """``files`` have the shapes of the first of ``names``."""

    def __init__(self, files: Sequence[TokenFile], subset: Subset, length: int | None, names: tuple[str, str]) -> None:
        super().__init__(files, subset, length, None)
        self._dataset, self._second = names
        seconds = [described(path, self._second) for path, _ in files]
        for (path, shape), (_, other) in zip(files, seconds, strict=True):
            if shape[0] != other[0]:
                raise ValueError(f"{path} has {shape[0]} samples in {names[0]!r}, and {other[0]} in {names[1]!r}.")
        check_alike(seconds)
        self.second_file = seconds[0]

    def sample(self, index: int) -> Any:
        number, row = self.place(index)
        first, path = super().sample(index), self._files[number].path
        try:
            return Record(f"{path}, row {row}", first, self._data(number).file[self._second][row])
        except OSError as error:
            raise unreadable(path, error) from None


def described(path: Path, name: str) -> TokenFile:
    try:
        with h5py.File(path, "r") as file:
            data = file.get(name)
            if (
                not isinstance(data, h5py.Dataset)
                or data.dtype.kind not in "iu"
                or data.ndim < 2
                or 0 in data.shape[1:]
            ):
                raise ValueError(
                    f"{path} needs a dataset {name!r} with rows of integers for each sample, and has {list(file)[:5]}. "
                    "Name data that was prepared for this model."
                )
            return TokenFile(path, data.shape)
    except OSError as error:
        raise unreadable(path, error) from None
