"""Documents whose sentences are labelled as in the summary, or not."""

import os
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from lightning_wse._checks import check_at_least, check_counts
from lightning_wse.data._encoders._batches import Sample, example, inputs, ones, padded
from lightning_wse.data._encoders._corpus import Corpus
from lightning_wse.data._encoders._tabular import RowSamples, TableProcessor, check_lengths, indices
from lightning_wse.data._encoders._vocabulary import Vocabulary
from lightning_wse.data._tables import Row

_COLUMNS = ("input_token_ids|input_ids", "labels", "segment_ids|token_type_ids", "cls_indices")


class BertSumCSVDataProcessor(TableProcessor):
    """Rows of four lists: `input_token_ids` and their `segment_ids`, the sentences' `cls_indices` and their `labels`.

    Args:
        max_sequence_length: Rows are padded or cut to this length. The last token is always kept.
        max_cls_tokens: The most sentences of a row that are scored.
        vocab_file: Its [PAD] is the id of padding. A Model Zoo file's model decides it, if it has one.
        pad_id: That id, instead. With neither, it is 0.
        num_labels: The classes of a sentence.
    """

    _idle_keys = TableProcessor._idle_keys | {"do_lower", "mask_whole_word"}
    _from_model: ClassVar[dict[str, type]] = {"vocab_file": str, "num_labels": int}

    def __init__(
        self,
        *,
        max_sequence_length: int,
        max_cls_tokens: int,
        vocab_file: str | os.PathLike | None = None,
        pad_id: int | None = None,
        num_labels: int = 2,
        **keys: Any,
    ) -> None:
        super().__init__(**keys)
        check_at_least(2, max_sequence_length=max_sequence_length)
        check_at_least(0, pad_id=pad_id or 0)
        check_counts(1, max_cls_tokens=max_cls_tokens, num_labels=num_labels)
        self._length, self._sentences, self._classes = max_sequence_length, max_cls_tokens, num_labels
        self._vocab_file, self._pad = vocab_file, pad_id

    def _samples(self) -> RowSamples:
        pad = self._pad
        if pad is None and self._vocab_file is not None:
            pad = Vocabulary(self._vocab_file, False, self._vocab_size).special("[PAD]")
        corpus = Corpus(self._files(), _COLUMNS)
        return _Documents(corpus, self._length, self._sentences, self._classes, self._vocab_size, pad or 0)

    def _example(self, model: Any) -> Any:
        shape = (self._sentences,)
        return example(self._length, labels=shape, cls_indices=shape, cls_weights=shape)


@dataclass
class _Documents(RowSamples):
    corpus: Corpus
    length: int
    sentences: int
    classes: int
    vocab_size: int | None
    pad: int

    def read(self, row: Row) -> Sample:
        ids, segments = indices(row, "input_token_ids", self.vocab_size), indices(row, "segment_ids", None)
        check_lengths(row, input_token_ids=ids, segment_ids=segments)
        if not len(ids):
            raise row.error("it has no tokens. Remove the row.")
        starts, labels = indices(row, "cls_indices", len(ids)), indices(row, "labels", self.classes)
        check_lengths(row, cls_indices=starts, labels=labels)
        kept = np.flatnonzero((starts < self.length - 1) | (len(ids) <= self.length))[: self.sentences]
        ids = np.delete(ids, slice(self.length - 1, -1))
        return inputs(ids, segments[: self.length], self.length, self.pad) | {
            "labels": padded(labels[kept], self.sentences),
            "cls_indices": padded(starts[kept], self.sentences),
            "cls_weights": ones(len(kept), self.sentences),
        }
