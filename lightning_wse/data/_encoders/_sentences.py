"""Texts, or pairs of texts, with a class or with scores."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Final, Literal

import numpy as np

from lightning_wse._checks import check_at_least, check_counts, check_switches
from lightning_wse.data._encoders._batches import Sample, example, inputs
from lightning_wse.data._encoders._corpus import Corpus, Listed
from lightning_wse.data._encoders._tabular import RowSamples, TableProcessor
from lightning_wse.data._encoders._vocabulary import Vocabulary
from lightning_wse.data._lists import resolved
from lightning_wse.data._tables import Row

_SINGLE: Final = "single_label_classification"
_MULTIPLE: Final = "multi_label_classification"
_REGRESSION: Final = "regression"


@dataclass(frozen=True)
class _Task:
    texts: Sequence[str]
    labels: Sequence[str]
    classes: int
    names: Sequence[str] = ()
    problem: str = _SINGLE
    # For each entry that says where a sample is from, the stem of that file.
    parts: Sequence[tuple[str, str]] = ()
    advice: str = ""

    def label(self, row: Row) -> np.ndarray:
        columns = [each.partition("|")[0] for each in self.labels]
        if self.problem != _SINGLE:
            values = np.array([row.number(column) for column in columns])
            low, high = (0, 1) if self.problem == _MULTIPLE else (-1e30, 1e30)
            for column in (column for column, value in zip(columns, values, strict=True) if not low <= value <= high):
                raise row.error(f"{column} is {row.cells[column]:.80}, and must be from {low} to {high}.")
            return values.astype(np.float32)
        if not self.names:
            return np.array(row.integer(columns[0], self.classes, self.advice))
        names, text = [each.casefold() for each in self.names], row.cells[columns[0]].strip()
        # A spreadsheet may have turned the name 1 into 1.0.
        for name in (each for each in (text.casefold(), text.removesuffix(".0")) if each in names):
            return np.array(names.index(name))
        raise row.error(f"{columns[0]} is {text!r:.80}, and must be one of {', '.join(self.names):.300}.")


class _Sentences(TableProcessor):
    """The keys of every task on whole texts.

    Args:
        vocab_file: One token a line. BERT's splits texts into word pieces, and ESM's into letters.
        max_sequence_length: Rows are padded or cut to this length. Of a pair, the longer text is cut first.
        do_lower: Whether texts lose their capitals and accents, as an uncased vocabulary needs.
    """

    _task: _Task

    def __init__(
        self, *, vocab_file: str | os.PathLike, max_sequence_length: int, do_lower: bool = False, **keys: Any
    ) -> None:
        super().__init__(**keys)
        check_at_least(2 * len(self._task.texts) + 1, max_sequence_length=max_sequence_length)
        check_switches(do_lower=do_lower)
        self._vocab_file, self._length, self._do_lower = vocab_file, max_sequence_length, do_lower

    def _samples(self) -> RowSamples:
        vocabulary = Vocabulary(self._vocab_file, self._do_lower, self._vocab_size)
        corpus = Corpus(self._files(), [*self._task.texts, *self._task.labels])
        return _Texts(corpus, vocabulary, self._length, self._task)

    def _example(self, model: Any) -> Any:
        return example(self._length, labels=() if self._task.problem == _SINGLE else (len(self._task.labels),))


class SequenceClassificationDataProcessor(_Sentences):
    """Any table of texts or proteins with labels. A Model Zoo file's model decides `problem_type` and `num_labels`.

    Args:
        text_columns: One column, or the two of a pair. By default `text`, `sentence` or `sequence`.
        label_columns: One column of classes, or one for each score. By default `label` or `labels`.
        label_names: The classes in the order of their numbers, if the file has names.
        problem_type: Whether a label is one class, a share from 0 to 1 in each column, or any number in each.
            By default the first, or the last if `num_labels` is 1.
        num_labels: The number of classes or of label columns.
    """

    _from_model: ClassVar[dict[str, type]] = {"num_labels": int, "problem_type": str}

    def __init__(
        self,
        *,
        text_columns: str | list[str] | None = None,
        label_columns: str | list[str] | None = None,
        label_names: list[str] | None = None,
        problem_type: Literal["single_label_classification", "multi_label_classification", "regression"] | None = None,
        num_labels: int | None = None,
        **keys: Any,
    ) -> None:
        texts, labels = _names(text_columns, "text|sentence|sequence"), _names(label_columns, "label|labels")
        names = [str(each) for each in label_names or ()]
        check_counts(1, num_labels=num_labels)
        problem_type = problem_type or (_REGRESSION if num_labels == 1 else _SINGLE)
        if len(texts) > 2:
            raise ValueError(f"text_columns names {len(texts)} columns. Name one, or the two of a pair.")
        if problem_type not in (_SINGLE, _MULTIPLE, _REGRESSION):
            raise ValueError(f"problem_type is {problem_type!r}, and must be {_SINGLE}, {_MULTIPLE} or {_REGRESSION}.")
        if len(labels) != (wanted := 1 if problem_type == _SINGLE else num_labels or len(labels)):
            raise ValueError(f"label_columns names {len(labels)} columns, and this {problem_type} needs {wanted}.")
        if names and problem_type != _SINGLE:
            raise ValueError(f"label_names is for {_SINGLE}. Leave it out.")
        if names and not len({*map(str.casefold, names)}) == len(names) <= (num_labels or len(names)):
            raise ValueError(f"label_names must all differ, and be no more than num_labels. They are {names!s:.200}.")
        advice = " If the classes have names, list them in label_names."
        self._task = _Task(texts, labels, num_labels or 2**31, names, problem_type, advice=advice)
        super().__init__(**keys)


class _Glue(_Sentences):
    """A task of GLUE.

    Args:
        data_dir: The task's folder, as GLUE has it.
        is_training: Whether `train.tsv` is read, and not the development set.
        num_labels: The model's classes, which must be enough for the task.
    """

    _from_model: ClassVar[dict[str, type]] = {"num_labels": int}

    def __init__(
        self, *, data_dir: str | os.PathLike, is_training: bool, num_labels: int | None = None, **keys: Any
    ) -> None:
        check_switches(is_training=is_training)
        if num_labels is not None and num_labels < self._task.classes:
            raise ValueError(f"num_labels is {num_labels}, and this task has {self._task.classes} classes.")
        super().__init__(data_dir=data_dir, **keys)
        self._folder = data_dir
        self._stems = ["train"] if is_training else [stem for _, stem in self._task.parts] or ["dev"]

    def _files(self) -> list[Listed]:
        paths = [resolved(self._folder, "data_dir") / f"{stem}.tsv" for stem in self._stems]
        saved = [(path, path.with_suffix(".csv")) for path in paths]
        return [(csv if csv.exists() and not tsv.exists() else tsv, None) for tsv, csv in saved]


class SST2DataProcessor(_Glue):
    """The sentiment of sentences: `train.tsv` or `dev.tsv`, with the columns `sentence` and `label`."""

    _task = _Task(["sentence"], ["label"], 2)


class MNLIDataProcessor(_Glue):
    """Whether `sentence1` entails `sentence2`, by `gold_label`: `train.tsv`, or both development sets.

    Batches of `dev_matched.tsv` and `dev_mismatched.tsv` also hold `is_matched` and `is_mismatched`.
    """

    _task = _Task(
        ["sentence1", "sentence2"],
        ["gold_label"],
        3,
        ["entailment", "neutral", "contradiction"],
        parts=[("is_matched", "dev_matched"), ("is_mismatched", "dev_mismatched")],
    )


def _names(given: str | list[str] | None, default: str) -> list[str]:
    return [given] if isinstance(given, str) else list(given or [default])


class _Texts(RowSamples):
    # Labels alone are quick to check.
    checked_first = 2**27

    def __init__(self, corpus: Corpus, vocabulary: Vocabulary, length: int, task: _Task) -> None:
        super().__init__(corpus)
        self._vocabulary, self._length, self._task = vocabulary, length, task
        self._first, self._separator, self._pad = map(vocabulary.special, ("[CLS]", "[SEP]", "[PAD]"))

    def check(self, row: Row) -> object:
        return self._task.label(row)

    def read(self, row: Row) -> Sample:
        first, *others = (self._vocabulary.encode(row.cells[each.partition("|")[0]]) for each in self._task.texts)
        room = self._length - 2 - len(others)
        first = first[: max(room - sum(map(len, others)), (room + 1) // 2)]
        second = [*others[0][: room - len(first)], self._separator] if others else []
        ids = [self._first, *first, self._separator, *second]
        sample = inputs(ids, np.arange(len(ids)) >= len(first) + 2, self._length, self._pad)
        parts = {name: np.array(int(row.path.stem == stem)) for name, stem in self._task.parts}
        return sample | {"labels": self._task.label(row)} | (parts if any(parts.values()) else {})
