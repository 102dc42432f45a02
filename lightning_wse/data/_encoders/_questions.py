"""Questions whose answer is a span of a context."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_wse._checks import check_at_least, check_counts, check_switches
from lightning_wse.data._encoders._batches import Sample, example, inputs, padded
from lightning_wse.data._encoders._corpus import Corpus
from lightning_wse.data._encoders._tabular import (
    RowSamples,
    TableProcessor,
    check_fits,
    check_lengths,
    index,
    indices,
)
from lightning_wse.data._encoders._vocabulary import Vocabulary
from lightning_wse.data._tables import Row

_IDS = ("input_ids", "segment_ids|token_type_ids", "start_positions|start_position", "end_positions|end_position")


class BertQADataProcessor(TableProcessor):
    """Batches whose `labels`, `[batch, 2]`, are the first and the last token of each answer.

    With `vocab_file`, a row has the texts `question`, `context` and `answer`, and perhaps `answer_start` in characters.
    An empty answer points to [CLS]. Without it, a row has the lists `input_ids`, `segment_ids` and perhaps
    `input_mask`, and the numbers `start_positions` and `end_positions`.

    Args:
        max_sequence_length: Rows are padded to this length.
        vocab_file: One token a line.
        do_lower: Whether texts lose their capitals and accents, as an uncased vocabulary needs.
        max_query_length: A question is cut to this many tokens, and to half of the row.
        doc_stride: Of a context that is too long, a window is taken, which moves by this until it holds the answer.
    """

    def __init__(
        self,
        *,
        max_sequence_length: int,
        vocab_file: str | os.PathLike | None = None,
        do_lower: bool = False,
        max_query_length: int = 64,
        doc_stride: int = 128,
        **keys: Any,
    ) -> None:
        super().__init__(**keys)
        check_at_least(5, max_sequence_length=max_sequence_length)
        check_counts(1, max_query_length=max_query_length, doc_stride=doc_stride)
        check_switches(do_lower=do_lower)
        self._length, self._vocab_file, self._do_lower = max_sequence_length, vocab_file, do_lower
        self._query, self._stride = min(max_query_length, (max_sequence_length - 3) // 2), doc_stride
        given = {"do_lower": do_lower, "max_query_length": max_query_length != 64, "doc_stride": doc_stride != 128}
        if vocab_file is None:
            self._without_effect |= {name: "without vocab_file" for name in given if given[name]}

    def _samples(self) -> RowSamples:
        if self._vocab_file is None:
            corpus = Corpus(self._files(), _IDS, ["input_mask|attention_mask"])
            return _Tokenized(corpus, self._length, self._vocab_size)
        vocabulary = Vocabulary(self._vocab_file, self._do_lower, self._vocab_size)
        corpus = Corpus(self._files(), ["question", "context"], ["answer|answer_text", "answer_start"])
        return _Texts(corpus, vocabulary, self._length, self._query, self._stride)

    def _example(self, model: Any) -> Any:
        return example(self._length, labels=(2,))


@dataclass
class _Tokenized(RowSamples):
    corpus: Corpus
    length: int
    vocab_size: int | None

    def read(self, row: Row) -> Sample:
        ids, segments = indices(row, "input_ids", self.vocab_size), indices(row, "segment_ids", None)
        mask = indices(row, "input_mask", 2) if "input_mask" in row.cells else np.ones_like(ids)
        check_lengths(row, input_ids=ids, segment_ids=segments, input_mask=mask)
        check_fits(row, len(ids), self.length)
        start, end = (index(row, name, len(ids)) for name in ("start_positions", "end_positions"))
        if end < start or not mask[end]:
            raise row.error(f"the answer from token {start} to {end} ends before its start, or in the padding.")
        sample = inputs(ids, segments, self.length, 0)
        return sample | {"attention_mask": padded(mask, self.length), "labels": np.array([start, end])}


@dataclass
class _Texts(RowSamples):
    corpus: Corpus
    vocabulary: Vocabulary
    length: int
    query: int
    stride: int

    def read(self, row: Row) -> Sample:
        first, separator, pad = map(self.vocabulary.special, ("[CLS]", "[SEP]", "[PAD]"))
        head = [first, *self.vocabulary.pieces(row.cells["question"]).ids[: self.query], separator]
        context, room = self.vocabulary.pieces(row.cells["context"]), self.length - len(head) - 1
        window, labels = 0, [0, 0]
        if span := _answer(row):
            inside = [at for at, (start, stop) in enumerate(context.offsets) if start < span.stop and stop > span.start]
            check_fits(row, len(inside), room, "tokens in its answer", "the room that max_sequence_length leaves")
            steps = max(0, -((room - 1 - inside[-1]) // self.stride))
            window = min(steps * self.stride, inside[0], max(0, len(context) - room))
            labels = [len(head) + at - window for at in (inside[0], inside[-1])]
        ids = [*head, *context.ids[window : window + room], separator]
        return inputs(ids, np.arange(len(ids)) >= len(head), self.length, pad) | {"labels": np.array(labels)}


def _answer(row: Row) -> range:
    """Its characters in the context."""
    if "answer" not in row.cells:
        raise ValueError(f"{row.path} has no column answer. Add it, with empty cells where there is no answer.")
    context, answer = row.cells["context"], row.cells["answer"]
    if not answer.strip():
        return range(0)
    is_placed = bool(row.cells.get("answer_start", "").strip())
    start = row.integer("answer_start", len(context)) if is_placed else context.find(answer := answer.strip())
    if start < 0 or not context.startswith(answer, start):
        place = f"at character {start} of" if is_placed else "in"
        raise row.error(f"the answer {answer!r:.80} is not {place} the context.")
    return range(start, start + len(answer))
