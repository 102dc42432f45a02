"""Tokens with a label each, as for finding named entities."""

import os
from typing import Any, ClassVar

import numpy as np

from lightning_wse._checks import check_at_least, check_counts, check_switches
from lightning_wse.data._encoders._batches import INPUTS, Sample, example, inputs, padded
from lightning_wse.data._encoders._corpus import Corpus
from lightning_wse.data._encoders._tabular import RowSamples, TableProcessor, check_lengths
from lightning_wse.data._encoders._vocabulary import Vocabulary
from lightning_wse.data._lists import read_labels
from lightning_wse.data._tables import Row


class BertTokenClassifierDataProcessor(TableProcessor):
    """Rows of word pieces in `tokens` and as many `labels`, with spaces between them.

    [CLS] and [SEP] are added where a row lacks them. They count towards the loss if there are labels of those names.
    A Model Zoo file's model decides `label_vocab_file`, `num_classes` and `include_padding_in_loss`, if it has them.

    Args:
        vocab_file: One token a line.
        label_vocab_file: JSON that gives each label its number.
        max_sequence_length: Rows are padded or cut to this length.
        do_lower: Whether tokens are looked up in lower case.
        num_classes: If given, a label's number outside it is an error.
        include_padding_in_loss: Whether `loss_mask` is 1 on padding too.
        labels_pad_id: The label of padding. By default that of [PAD], or else 0.
    """

    _idle_keys = (TableProcessor._idle_keys - {"labels_pad_id"}) | {"mask_whole_word"}
    _from_model: ClassVar[dict[str, type]] = {
        "label_vocab_file": str,
        "num_classes": int,
        "include_padding_in_loss": bool,
    }

    def __init__(
        self,
        *,
        vocab_file: str | os.PathLike,
        label_vocab_file: str | os.PathLike,
        max_sequence_length: int,
        do_lower: bool = False,
        num_classes: int | None = None,
        include_padding_in_loss: bool = False,
        labels_pad_id: int | None = None,
        **keys: Any,
    ) -> None:
        super().__init__(**keys)
        check_at_least(3, max_sequence_length=max_sequence_length)
        check_counts(1, num_classes=num_classes)
        check_switches(do_lower=do_lower, include_padding_in_loss=include_padding_in_loss)
        self._classes = range(num_classes or 2**31)
        if labels_pad_id is not None and labels_pad_id not in self._classes:
            raise ValueError(f"labels_pad_id is {labels_pad_id}, and must be from 0 to {self._classes[-1]}.")
        self._vocab_file, self._label_file, self._do_lower = vocab_file, label_vocab_file, do_lower
        self._length, self._counts_padding, self._pad = max_sequence_length, include_padding_in_loss, labels_pad_id

    def _samples(self) -> RowSamples:
        vocabulary = Vocabulary(self._vocab_file, self._do_lower, self._vocab_size)
        labels = read_labels(self._label_file, len(self._classes))
        padding = labels.get("[PAD]", 0) if self._pad is None else self._pad, self._counts_padding
        return _Tagged(Corpus(self._files(), ["tokens", "labels"]), vocabulary, labels, self._length, padding)

    def _example(self, model: Any) -> Any:
        return example(self._length, [*INPUTS, "labels", "loss_mask"])


class _Tagged(RowSamples):
    def __init__(
        self, corpus: Corpus, vocabulary: Vocabulary, labels: dict[str, int], length: int, padding: tuple[int, bool]
    ) -> None:
        super().__init__(corpus)
        self._vocabulary, self._labels, self._length, self._padding = vocabulary, labels, length, padding
        self._first, self._last, self._pad = map(vocabulary.special, ("[CLS]", "[SEP]", "[PAD]"))

    def read(self, row: Row) -> Sample:
        ids, names = self._vocabulary.ids(row.cells["tokens"].split()), row.cells["labels"].split()
        check_lengths(row, tokens=ids, labels=names)
        for name in (each for each in names if each not in self._labels):
            raise row.error(f"the label {name!r:.80} is not in label_vocab_file, which has {[*self._labels]!s:.300}.")
        if ids[0] != self._first:
            ids, names = [self._first, *ids], ["[CLS]", *names]
        if ids[-1] != self._last:
            ids, names = [*ids, self._last], [*names, "[SEP]"]
        del ids[self._length - 1 : -1], names[self._length - 1 : -1]
        label, weight = self._padding
        return inputs(ids, [], self._length, self._pad) | {
            "labels": padded([self._labels.get(name, label) for name in names], self._length, label),
            "loss_mask": padded([name in self._labels for name in names], self._length, weight, np.float32),
        }
