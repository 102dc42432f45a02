"""Random access to the samples of several token files."""

import bisect
import itertools
import os
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_wse.data._files import TokenFile, unreadable

_ROWS = ("input_ids", "attention_mask", "labels")
_MAX_OPEN_FILES = 64  # A corpus may have more files than a process has descriptors.


class TokenDataset(Dataset[dict[str, Tensor]]):
    """Indexed by a list of sample numbers, it returns their batch."""

    def __init__(self, files: Sequence[TokenFile], max_sequence_length: int | None) -> None:
        path, shape = files[0]
        self._files = files
        self._starts = [0, *itertools.accumulate(file.shape[0] for file in files)]
        self._is_corpus = len(shape) == 1
        self._open: OrderedDict[int, h5py.Dataset] = OrderedDict()
        self._pid = os.getpid()
        if self._is_corpus:
            if max_sequence_length is None:
                raise ValueError(f"{path} is one run of tokens (corpus layout). Set max_sequence_length to cut it up.")
            self.sequence_length = max_sequence_length
        else:
            if max_sequence_length not in (None, shape[2]):
                raise ValueError(
                    f"max_sequence_length is {max_sequence_length}, but {path} holds samples of {shape[2]} tokens. "
                    "Leave it out, or prepare the data again at that length."
                )
            self.sequence_length = shape[2]

    def __len__(self) -> int:
        total = self._starts[-1]
        return max(total - 1, 0) // self.sequence_length if self._is_corpus else total

    def __getitem__(self, indices: Sequence[int]) -> dict[str, Tensor]:
        rows = np.empty((len(_ROWS), len(indices), self.sequence_length), dtype=np.int32)
        for slot, index in enumerate(indices):
            if self._is_corpus:
                tokens = self._read(index * self.sequence_length, (index + 1) * self.sequence_length + 1)
                rows[0, slot], rows[1, slot], rows[2, slot] = tokens[:-1], 1, tokens[1:]
            else:
                rows[:, slot] = self._read(index, index + 1)[0, : len(_ROWS)]
        return {name: torch.from_numpy(row) for name, row in zip(_ROWS, rows, strict=True)}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open": OrderedDict()}

    def _read(self, start: int, stop: int) -> np.ndarray:
        """A range of the first dimension, with the files laid end to end."""
        pieces = []
        while start < stop:
            number = bisect.bisect_right(self._starts, start) - 1
            offset, end = self._starts[number], min(stop, self._starts[number + 1])
            try:
                pieces.append(self._data(number)[start - offset : end - offset])
            except OSError as error:
                raise unreadable(self._files[number].path, error) from None
            start = end
        return np.concatenate(pieces)

    def _data(self, number: int) -> h5py.Dataset:
        if self._pid != os.getpid():  # HDF5 handles must not be used across a fork.
            self._open, self._pid = OrderedDict(), os.getpid()
        if number not in self._open:
            if len(self._open) == _MAX_OPEN_FILES:
                self._open.popitem(last=False)[1].file.close()
            path, shape = self._files[number]
            data = h5py.File(path, "r")["data"]
            if data.shape != shape:
                raise ValueError(f"{path} changed from {list(shape)} to {list(data.shape)} during the run. Restart it.")
            self._open[number] = data
        self._open.move_to_end(number)
        return self._open[number]
