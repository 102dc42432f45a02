"""Batches from one source or from a mixture of several."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_wse.data._order import PADDING
from lightning_wse.data._settings import Sinks
from lightning_wse.data._source import Source

ROWS = ("input_ids", "attention_mask", "labels", "attention_span", "position_ids")
_MINOR_WEIGHT = 0.05  # A source of no more than this need not be read through in an epoch.


class Mixture:
    """An epoch's slots. Each source fills its share, and repeats if it is short."""

    def __init__(self, sources: Sequence[Source], weights: Sequence[float], interleaving_seed: int | None) -> None:
        self.sources = sources
        needed = [len(source) / weight for source, weight in zip(sources, weights, strict=True)]
        total = max([each for each, weight in zip(needed, weights, strict=True) if weight > _MINOR_WEIGHT] or needed)
        self.shares = [int(total * weight) for weight in weights]
        self._starts = [0, *itertools.accumulate(self.shares)]
        self._slots: np.ndarray | None = None
        if interleaving_seed is not None and len(sources) > 1:
            owners = np.repeat(np.arange(len(sources), dtype=np.min_scalar_type(len(sources))), self.shares)
            np.random.default_rng(interleaving_seed).shuffle(owners)
            # Each source keeps its own order.
            self._slots = np.empty(len(self), np.min_scalar_type(len(self)))
            self._slots[np.argsort(owners, kind="stable")] = np.arange(len(self), dtype=self._slots.dtype)

    def __len__(self) -> int:
        return self._starts[-1]

    def sample(self, index: int) -> np.ndarray:
        slot = index if self._slots is None else int(self._slots[index])
        number = bisect.bisect_right(self._starts, slot) - 1
        source = self.sources[number]
        return source.sample((slot - self._starts[number]) % len(source))


class TokenDataset(Dataset[dict[str, Tensor] | Exception]):
    """Indexed by a list of sample numbers, it returns their batch."""

    def __init__(self, mixture: Mixture, use_vsl: bool, sinks: Sequence[Sinks]) -> None:
        self._mixture = mixture
        self._names = ROWS if use_vsl else ROWS[:3]
        self._sinks = sinks
        self._length = mixture.sources[0].sequence_length
        path, shape = mixture.sources[0].first_file
        if use_vsl and shape[1:2] != (5,):
            raise ValueError(
                f"use_vsl needs samples of five rows, but {path} holds data of shape {list(shape)}. "
                "Turn it off, or prepare the data with use_vsl."
            )
        self._with_sinks(np.empty((3, 0, self._length), np.int32))

    def __getitem__(self, indices: Sequence[int]) -> dict[str, Tensor] | Exception:
        rows = np.zeros((len(self._names), len(indices), self._length), dtype=np.int32)
        try:
            for slot, index in enumerate(indices):
                if index != PADDING:
                    rows[:, slot] = self._mixture.sample(index)[: len(rows)]
        except (ValueError, OSError) as error:
            # Returned, because a DataLoader would bury the message in its worker's traceback.
            return (ValueError if isinstance(error, ValueError) else OSError)(str(error))
        return {name: torch.from_numpy(row) for name, row in zip(self._names, self._with_sinks(rows), strict=True)}

    def _with_sinks(self, rows: np.ndarray) -> np.ndarray:
        for token, count, start, truncate in self._sinks:
            length = rows.shape[2]
            if start > length:
                raise ValueError(f"sink_token_start_pos is {start}, past the end of a sample of {length} tokens.")
            sinks = np.broadcast_to(np.array([token, 0, token], np.int32)[:, None, None], (*rows.shape[:2], count))
            rows = np.concatenate((rows[..., :start], sinks, rows[..., start:]), axis=2)
            rows = np.ascontiguousarray(rows[..., : length if truncate else None])
        return rows
