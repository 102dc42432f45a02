"""What the processors of CSV and TSV files share: each row is one sample."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from lightning_wse._checks import check_counts
from lightning_wse.data._base import DataProcessor, Samples
from lightning_wse.data._encoders._batches import Sample, checksum, out_of_range, taken_from
from lightning_wse.data._encoders._corpus import Corpus, Listed, WindowedOrder, listed
from lightning_wse.data._lists import is_little
from lightning_wse.data._order import SampleOrder
from lightning_wse.data._settings import Folders
from lightning_wse.data._tables import Row

# Checkpoints hold a checksum of so many rows from each end, so a change would make every run start its data again.
_FINGERPRINTED = 16


class RowSamples(Samples):
    # Characters that are checked before the run starts. A fault in a later row shows when that is read.
    checked_first = 2**20

    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus

    def read(self, row: Row) -> Sample:
        raise NotImplementedError

    def check(self, row: Row) -> object:
        return self.read(row)

    def __len__(self) -> int:
        return len(self.corpus)

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        return self.read(self.corpus[index])

    def fingerprint(self) -> str:
        ends = (*range(len(self))[:_FINGERPRINTED], *range(len(self))[-_FINGERPRINTED:])
        return checksum(self.corpus.counts, (self.read(self.corpus[index]) for index in ends))


class TableProcessor(DataProcessor):
    """A subclass defines `_samples`.

    Args:
        data_dir: A CSV or TSV file, or a folder whose `meta.dat` has a line `<file> <rows>` for each. Or several.
        shuffle: Whether each epoch has a random order.
        vocab_size: If given, a token id outside it is an error. A Model Zoo file's model decides it.
    """

    # The values of padding never reach the loss, and every batch has the full length.
    _idle_keys = frozenset({"attn_mask_pad_id", "buckets", "input_pad_id", "labels_pad_id", "segment_pad_id"})
    # The model's keys that are also arguments here.
    _from_model: ClassVar[dict[str, type]] = {}

    def __init__(self, *, data_dir: Folders, shuffle: bool = True, vocab_size: int | None = None, **keys: Any) -> None:
        super().__init__(shuffle=shuffle, **keys)
        check_counts(1, vocab_size=vocab_size)
        self._data_dir, self._vocab_size = data_dir, vocab_size
        self._counts: Sequence[int] = ()

    def open(self) -> Samples:
        samples, characters = self._samples(), 0
        for row in samples.corpus:
            samples.check(row)
            if (characters := characters + sum(map(len, row.cells.values()))) > samples.checked_first:
                break
        self._counts = samples.corpus.counts
        return samples

    @property
    def _opens_quickly(self) -> bool:  # type: ignore[override]
        """A file that no `meta.dat` lists is read through, to count its rows."""
        return is_little(path for path, count in self._files() if count is None)

    def _files(self) -> list[Listed]:
        return listed(self._data_dir)

    def _samples(self) -> RowSamples:
        raise NotImplementedError

    def _order(self, samples: int, available: int | None = None) -> SampleOrder:
        return WindowedOrder(**vars(super()._order(samples)), counts=self._counts)

    @classmethod
    def _implied_by(cls, name: str, model: Mapping[str, Any]) -> dict[str, Any]:
        return taken_from(model, {"vocab_size": int} | cls._from_model)


def indices(row: Row, column: str, below: int | None, counted: np.ndarray | None = None) -> np.ndarray:
    """A list of whole numbers. Those where ``counted`` is 0 are padding, and become 0."""
    values = numbers(row, column)
    if counted is not None:
        check_lengths(row, **{column: values, "its mask": counted})
        values = np.where(counted != 0, values, 0)
    if not np.array_equal(values, values.round()):
        raise row.error(f"{column} must hold whole numbers.")
    whole = values.astype(np.int64)
    if problem := out_of_range(column, whole, below):
        raise row.error(problem)
    return whole


def numbers(row: Row, column: str) -> np.ndarray:
    items = row.items(column, float)
    try:
        values = np.array(items, np.float64)
    except OverflowError:
        values = np.array([np.inf])
    if not (abs(values) < 2**53).all():
        raise row.error(f"{column} holds a number that is too large, or not finite.")
    return values


def index(row: Row, column: str, below: int) -> int:
    """One number, which may be written as a list."""
    if "[" not in row.cells[column]:
        return row.integer(column, below)
    if len(values := indices(row, column, below)) != 1:
        raise row.error(f"{column} must be one number, and has {len(values)}.")
    return int(values[0])


def check_lengths(row: Row, **lists: Sequence[Any] | np.ndarray) -> None:
    if len({*map(len, lists.values())}) > 1:
        found = ", ".join(f"{name} has {len(each)}" for name, each in lists.items())
        raise row.error(f"these must have the same number of items, but {found}.")


def check_fits(row: Row, count: int, most: int, what: str = "tokens", key: str = "max_sequence_length") -> None:
    if not count:
        raise row.error(f"it has no {what}. Remove the row.")
    if count > most:
        raise row.error(f"it has {count} {what}, and {key} is {most}. Raise that, or prepare the data again.")
