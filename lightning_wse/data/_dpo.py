"""Pairs of a chosen and a rejected answer."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lightning_wse.data._dataset import ROWS
from lightning_wse.data._files import PARAMS, TokenFile, read_params
from lightning_wse.data._rows import Rows, RowsProcessor, named, vocabulary_of
from lightning_wse.data._source import Source
from lightning_wse.models._shape import longest_sequence

_NAMES = tuple(f"{side}_{row}" for side in ("chosen", "rejected") for row in ROWS[:3])


class _PairSource(Source):
    def _samples(self, start: int, stop: int) -> np.ndarray:
        samples = super()._samples(start, stop)
        if self._vocab_size is not None:
            self._check_ids(samples[:, 3:6:2], start, self._vocab_size)
        return samples


class _Pairs(Rows):
    def sample(self, index: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return named(_NAMES, self.mixture.sample(index))


class DpoHDF5DataProcessor(RowsProcessor):
    """Batches of `input_ids`, `attention_mask` and `labels`, after `chosen_` and then `rejected_`.

    Args:
        vocab_size: If given, a token id or a label outside it is an error.
        shuffle_buffer: Has no effect, since all samples are shuffled, so a value gives a warning.
    """

    _row_counts = (len(_NAMES),)

    def __init__(self, *, vocab_size: int | None = None, shuffle_buffer: int | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._limit_ids(vocab_size)
        if shuffle_buffer is not None:
            self._without_effect["shuffle_buffer"] = "here, where all samples are shuffled and not a buffer of them"
        self._reads_features = isinstance(options.get("data_dir"), str | os.PathLike)

    @classmethod
    def _implied_by(cls, name: str, model: Mapping[str, Any]) -> dict[str, Any]:
        return vocabulary_of(model.get("policy_model"))

    def open(self) -> Rows:
        return _Pairs(self._mixture())

    def _source(self, files: list[TokenFile], *arguments: Any) -> Source:
        folder = files[0].path.parent
        features = (self._reads_features and read_params(folder).get("features")) or list(_NAMES)
        if not isinstance(features, list) or sorted(map(str, features)) != sorted(_NAMES):
            raise ValueError(
                f"features in {folder / PARAMS} is {features!s:.200}, but the rows must be {', '.join(_NAMES)}, "
                "in any order. Correct it, or prepare the data with `mode: dpo`."
            )
        subset, length, vocab_size = arguments
        return _PairSource(files, subset, length, vocab_size, [features.index(name) for name in _NAMES])

    def _example(self, model: Any) -> Any:
        length = self._max_sequence_length or longest_sequence(model)
        return length and dict.fromkeys(_NAMES, torch.empty(1, length, dtype=torch.int32, device="meta"))
