"""Random access to the samples of several token files."""

import bisect
import itertools
import os
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import numpy as np

from lightning_wse.data._files import TokenFile, unreadable
from lightning_wse.data._settings import Subset

_MAX_OPEN_FILES = 64  # A corpus may have more files than a process has descriptors.
_IGNORED_LABEL = -100  # torch's losses pass over it.
# What `survey` reads. Checkpoints hold its result, so a change would make every run start its data again.
_SURVEY_TOKENS, _SURVEY_SAMPLES, _SURVEY_PLACES = 2**20, 4096, 32


class Source:
    """The files laid end to end, cut down to a subset."""

    _dataset = "data"

    def __init__(
        self,
        files: Sequence[TokenFile],
        subset: Subset,
        max_sequence_length: int | None,
        vocab_size: int | None,
        row_order: list[int] | None = None,
    ) -> None:
        path, shape = self.first_file = files[0]
        self._files = files
        self._starts = [0, *itertools.accumulate(file.shape[0] for file in files)]
        self._is_corpus = len(shape) == 1
        self._vocab_size = vocab_size
        self._rows = row_order or slice(None)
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
        total = max(self._starts[-1] - 1, 0) // self.sequence_length if self._is_corpus else self._starts[-1]
        self._ranges = [range(int(total * low), int(total * high)) for low, high in subset]
        self._length = sum(map(len, self._ranges))

    def __len__(self) -> int:
        return self._length

    def samples(self, start: int, stop: int) -> np.ndarray:
        """Of shape [samples, rows, length]."""
        return np.concatenate([self._samples(run.start, run.stop) for run in self._runs(start, stop)])

    def sample(self, index: int) -> np.ndarray:
        """Of shape [rows, length]."""
        for each in self._ranges:
            if index < len(each):
                break
            index -= len(each)
        return self._samples(each[index], each[index] + 1)[0]

    def survey(self) -> int:
        """Reads all of a small source, or places spread over a large one. Returns a checksum that tells data apart."""
        most = max(2, min(_SURVEY_SAMPLES, _SURVEY_TOKENS // self.sequence_length))
        places, size = 1, len(self)
        if size > most:
            places = min(_SURVEY_PLACES, most)
            size = most // places
        checksum = 0
        for place in range(places if size else 0):
            start = place * (len(self) - size) // max(1, places - 1)
            checksum = zlib.crc32(self.samples(start, start + size)[:, :3].astype("<i4").tobytes(), checksum)
        # Open files would keep others from writing them, and a mixture may have hundreds of sources.
        while self._open:
            self._open.popitem()[1].file.close()
        return checksum

    def _runs(self, start: int, stop: int) -> Iterator[range]:
        for each in self._ranges:
            if run := each[max(start, 0) : max(stop, 0)]:
                yield run
            start, stop = start - len(each), stop - len(each)

    def _samples(self, start: int, stop: int) -> np.ndarray:
        length = self.sequence_length
        if self._is_corpus:
            tokens = self._read(start * length, stop * length + 1)
            inputs, labels = tokens[:-1].reshape(-1, length), tokens[1:].reshape(-1, length)
            samples = np.stack((inputs, np.ones_like(inputs), labels), axis=1)
        else:
            samples = self._read(start, stop)[:, self._rows]
        if self._vocab_size is not None:
            self._check_ids(samples[:, 0:3:2], start, self._vocab_size)
        return samples

    def _check_ids(self, ids: np.ndarray, first: int, vocab_size: int) -> None:
        if ids.min() >= 0 and ids.max() < vocab_size:
            return
        outside = (ids < 0) | (ids >= vocab_size)
        if not self._is_corpus:
            outside[:, 1] &= ids[:, 1] != _IGNORED_LABEL
        if outside.any():
            sample, is_label, position = map(int, np.unravel_index(outside.argmax(), outside.shape))
            index = first + sample
            at = index * self.sequence_length + position + is_label if self._is_corpus else index
            number = bisect.bisect_right(self._starts, at) - 1
            at -= self._starts[number]
            where = f"token {at} (in sample {index})" if self._is_corpus else f"sample {at}, position {position},"
            raise ValueError(
                f"{self._files[number].path}: {where} has the {'label' if is_label else 'token id'} "
                f"{ids[sample, is_label, position]}, but vocab_size is {vocab_size}. "
                "Use the vocab_size of the tokenizer that prepared the data."
            )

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
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _data(self, number: int) -> h5py.Dataset:
        if self._pid != os.getpid():  # HDF5 handles must not be used across a fork.
            self._open, self._pid = OrderedDict(), os.getpid()
        if number not in self._open:
            if len(self._open) == _MAX_OPEN_FILES:
                self._open.popitem(last=False)[1].file.close()
            path, shape = self._files[number]
            data = h5py.File(path, "r")[self._dataset]
            if data.shape != shape:
                raise ValueError(f"{path} changed from {list(shape)} to {list(data.shape)} during the run. Restart it.")
            self._open[number] = data
        self._open.move_to_end(number)
        return self._open[number]
