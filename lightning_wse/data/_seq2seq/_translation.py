"""Model Zoo's reader of sentence pairs."""

import os
import warnings
from typing import Any

import numpy as np

from lightning_wse.data._base import Samples
from lightning_wse.data._seq2seq._base import Seq2SeqProcessor, Seq2SeqSamples, located
from lightning_wse.data._seq2seq._lines import TokenLines


class TransformerDynamicDataProcessor(Seq2SeqProcessor):
    """Pairs each line of a source file with the same line of a target file, and skips pairs that do not fit.

    Args:
        tgt_vocab_file: The vocabulary of the target files. By default `src_vocab_file`.
    """

    _files_a_line = 2

    def __init__(self, *, tgt_vocab_file: str | os.PathLike | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._tgt_vocab_file = tgt_vocab_file
        idle = {"extra_ids": self._extra_ids, "pack_sequences": self._pack_sequences}
        self._without_effect |= {key: "on sentence pairs" for key, value in idle.items() if value}

    def open(self) -> Samples:
        source = self._vocabulary(self._vocab_file, "src_vocab_file")
        target = self._vocabulary(self._tgt_vocab_file, "tgt_vocab_file") if self._tgt_vocab_file else source
        files = self._files(source, target)
        rows, counts = zip(*(self._fitting(*each) for each in files), strict=True)
        if skipped := sum(counts) - sum(map(len, rows)):
            problem = (
                f"{skipped:,} of {sum(counts):,} pairs are skipped, since a side is empty or, with its end token, "
                f"longer than src_max_sequence_length={self._lengths[0]} or tgt_max_sequence_length={self._lengths[1]}."
            )
            if skipped == sum(counts):
                raise ValueError(f"{problem} Raise them.")
            warnings.warn(problem, stacklevel=2)
        return _Pairs(self, files, list(rows))

    def _fitting(self, source: TokenLines, target: TokenLines) -> tuple[np.ndarray, int]:
        """The lines that are read, and the number of all that are not blank in both files."""
        lengths = np.zeros((2, max(len(source.lengths), len(target.lengths))), np.int32)
        lengths[0, : len(source.lengths)], lengths[1, : len(target.lengths)] = source.lengths, target.lengths
        filled = lengths > 0
        # A stray blank line in one file would pair every later sentence with the wrong one.
        last = [int(np.flatnonzero(each).max(initial=-1)) + 1 for each in filled]
        if last[0] != last[1] and filled[0].sum() == filled[1].sum():
            line = np.flatnonzero(filled[0] != filled[1])[0] + 1
            raise ValueError(
                f"{source.path} ends at line {last[0]} and {target.path} at line {last[1]}, and line {line} is blank "
                "in only one. Each pair must be on the same line of both."
            )
        fits = filled & (lengths < np.array(self._lengths)[:, None])
        return np.flatnonzero(fits.all(axis=0)), int(filled.any(axis=0).sum())


class _Pairs(Seq2SeqSamples):
    def __init__(self, processor: Seq2SeqProcessor, files: list[list[TokenLines]], rows: list[np.ndarray]) -> None:
        super().__init__(processor, files)
        self._files, self._rows = files, rows
        self._ends = np.cumsum([len(each) for each in rows])

    def __len__(self) -> int:
        return int(self._ends[-1])

    def pair(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        file, place = located(self._ends, index)
        source, target = self._files[file]
        return source.ids(self._rows[file][place]), target.ids(self._rows[file][place])
