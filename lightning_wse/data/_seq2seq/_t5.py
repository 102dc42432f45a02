"""Model Zoo's reader for T5's pretraining."""

import warnings

import numpy as np

from lightning_wse.data._base import Samples
from lightning_wse.data._seq2seq._base import Seq2SeqProcessor, Seq2SeqSamples, located
from lightning_wse.data._seq2seq._corruption import corrupted, longest_piece, noise_of
from lightning_wse.data._seq2seq._lines import TokenLines, Vocabulary


class T5DynamicDataProcessor(Seq2SeqProcessor):
    """Cuts tokenized documents into pieces, and takes random spans out of each whenever it is read."""

    def open(self) -> Samples:
        vocabulary = self._vocabulary(self._vocab_file, "src_vocab_file")
        length = longest_piece(*self._lengths)
        self._check_sentinels(vocabulary, noise_of(length)[1])
        return _Pieces(self, self._files(vocabulary), length, len(vocabulary.tokens) + self._extra_ids - 1)

    def _check_sentinels(self, vocabulary: Vocabulary, spans: int) -> None:
        """A vocabulary may end with sentinels of its own, as transformers' does."""
        lacking = spans - self._extra_ids
        if lacking <= 0:
            return
        problem = f"extra_ids is {self._extra_ids}, and a sample needs up to {spans} sentinels"
        advice = f"Set extra_ids to at least {spans}, here and in the model."
        if lacking > len(vocabulary.tokens):
            raise ValueError(f"{problem}. {advice}")
        if not all(token.startswith("<extra_id_") for token in vocabulary.tokens[-lacking:]):
            warnings.warn(f"{problem}, so the vocabulary's last tokens serve as sentinels too. {advice}", stacklevel=2)


class _Pieces(Seq2SeqSamples):
    """Every token is in one piece. The lines of all files are numbered as one sequence, as are their tokens."""

    def __init__(self, processor: Seq2SeqProcessor, files: list[list[TokenLines]], length: int, sentinel: int) -> None:
        super().__init__(processor, files)
        self._files = [each for [each] in files]
        self._length, self._sentinel = length, sentinel
        self._file_ends = np.cumsum([len(each.lengths) for each in self._files])
        lengths = np.concatenate([each.lengths for each in self._files])
        self._line_ends = lengths.cumsum(dtype=np.int64)
        # No piece reaches from one run into the next.
        runs = self._line_ends[-1:] if processor._pack_sequences else lengths
        self._run_ends = runs if processor._pack_sequences else self._line_ends
        self._piece_ends = (-(-runs // length)).cumsum(dtype=np.int64)

    def __len__(self) -> int:
        return int(self._piece_ends[-1:].sum())

    def pair(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        run, piece = located(self._piece_ends, index)
        start = (int(self._run_ends[run - 1]) if run else 0) + piece * self._length
        stop, parts = min(start + self._length, int(self._run_ends[run])), []
        while start < stop:
            line, offset = located(self._line_ends, start)
            file, row = located(self._file_ends, line)
            parts.append(self._files[file].ids(row)[offset : offset + stop - start])
            start += len(parts[-1])
        return corrupted(np.concatenate(parts), self._sentinel, rng)
