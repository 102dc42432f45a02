"""Sample-layout HDF5 files whose rows are not a decoder's."""

import bisect
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from lightning_wse._checks import check_counts, check_switches
from lightning_wse.data._base import DataProcessor, Samples, _Batches
from lightning_wse.data._dataset import Mixture
from lightning_wse.data._files import TokenFile, check_alike, scan
from lightning_wse.data._identity import Identity
from lightning_wse.data._loader import BatchLoader
from lightning_wse.data._settings import Folders, MixturePart, sources_of
from lightning_wse.data._source import Source


class RowSource(Source):
    """It can also say where a sample lies."""

    def place(self, index: int) -> tuple[int, int]:
        """The number of its file, and its row there."""
        index = next(self._runs(index, index + 1)).start
        number = bisect.bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]


class Rows(Samples):
    def __init__(self, mixture: Mixture) -> None:
        self.mixture = mixture

    def __len__(self) -> int:
        return len(self.mixture)


class RowsProcessor(DataProcessor):
    """The keys that choose files and samples.

    Args:
        data_dir: A folder, or several. Every `*.h5` directly inside is read. Give either this or `mixture`.
        mixture: Sources to draw from, each with `data_dir`, `weight` and optionally `data_subset`.
        sort_files: Whether files are read in order of full path. If not, folder by folder as they are listed.
        max_sequence_length: If given, it must be the length of the samples.
        data_subset: The fractions of the samples to use, such as "0.0-0.5,0.75-1.0".
        num_samples: The length of an epoch. With `shuffle` it may exceed the data, which then repeats.
        use_vsl: Only false is supported.
    """

    # The numbers of rows that a sample may have.
    _row_counts: ClassVar[tuple[int, ...]]
    _vocab_size: int | None = None
    _pad_last = False

    def __init__(
        self,
        *,
        data_dir: Folders | None = None,
        mixture: list[MixturePart] | None = None,
        sort_files: bool = True,
        max_sequence_length: int | None = None,
        data_subset: str | None = None,
        num_samples: int | None = None,
        use_vsl: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._sources = sources_of(data_dir, mixture, data_subset)
        check_switches(sort_files=sort_files, use_vsl=use_vsl)
        check_counts(1, max_sequence_length=max_sequence_length, num_samples=num_samples)
        if use_vsl:
            raise ValueError(f"use_vsl is for packed text, which a {type(self).__name__} does not read. Leave it out.")
        self._sort_files, self._max_sequence_length, self._num_samples = sort_files, max_sequence_length, num_samples

    def _limit_ids(self, vocab_size: int | None) -> None:
        check_counts(1, vocab_size=vocab_size)
        self._vocab_size = vocab_size

    def _source(self, files: list[TokenFile], *arguments: Any) -> Source:
        """``arguments`` are the next three of `Source`."""
        raise NotImplementedError

    def open(self) -> Rows:
        raise NotImplementedError

    def _mixture(self) -> Mixture:
        sources = []
        for folders, subset, _, key in self._sources:
            files = scan(folders, self._sort_files, key, self._row_counts)
            sources.append(self._source(files, subset, self._max_sequence_length, self._vocab_size))
            if not len(sources[-1]):
                raise ValueError(f"{key} {', '.join(map(str, folders))} gives 0 samples. Add data.")
        check_alike([source.first_file for source in sources])
        weights = [source.weight for source in self._sources]
        return Mixture(sources, weights, None if self._shuffle else self._shuffle_seed)

    def _loader(self, rewind: bool) -> BatchLoader:
        rows = self.open()
        order = self._order(self._num_samples or len(rows), self._num_samples and len(rows))
        if order.samples > len(rows) and not self._shuffle:
            raise ValueError(
                f"num_samples is {order.samples}, but the data has {len(rows)} samples. "
                "Lower it, or set shuffle to true to repeat the data."
            )
        if not order.batches_per_epoch:
            raise ValueError(
                f"An epoch has {order.samples} samples, too few for one batch of {self._batch_size}. "
                "Add data, lower batch_size, or set drop_last to false."
            )
        batches, identity = _Batches(rows, order.seed), Identity(self._sources, rows.mixture, order, self._sort_files)
        return BatchLoader(batches, order, identity, pad_last=self._pad_last, rewind=rewind, **self._worker_options)


def vocabulary_of(decoder: Any) -> dict[str, Any]:
    """From a file's section. With it, a token beyond the vocabulary is traced to its file."""
    size = decoder.get("vocab_size") if isinstance(decoder, Mapping) else None
    return {"vocab_size": size} if isinstance(size, int) and size > 0 else {}


def named(names: tuple[str, ...], rows: np.ndarray) -> dict[str, np.ndarray]:
    return dict(zip(names, rows[: len(names)].astype(np.int32), strict=True))
