"""The loader that knows its place in the data."""

import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_wse.data._dataset import TokenDataset
from lightning_wse.data._order import SampleOrder


class _RankBatches:
    """This rank's share of one epoch's worth of batches, from `start` on."""

    def __init__(self, order: SampleOrder) -> None:
        self.order = order
        self.start = 0

    def __iter__(self) -> Iterator[list[int]]:
        # Asked here, because a loader may be made before the process group.
        rank, ranks = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
        )
        order = self.order
        if order.batch_size % ranks:
            raise ValueError(f"batch_size={order.batch_size} is global, and must be a multiple of the {ranks} ranks.")
        if not order.drop_last and order.samples % ranks:
            raise ValueError(
                f"The last batch has {order.samples % order.batch_size} samples, which {ranks} ranks "
                "cannot share equally. Set drop_last to true."
            )
        for batch in itertools.islice(order.batches(self.start), order.batches_per_epoch):
            share = len(batch) // ranks
            yield batch[rank * share : (rank + 1) * share]


class BatchLoader:
    """Each pass yields `len(loader)` batches, and starts where the last one stopped unless `rewind` is set.

    It wraps a DataLoader, because Lightning would rebuild a subclass around its own distributed sampler.
    """

    def __init__(self, dataset: TokenDataset, order: SampleOrder, *, rewind: bool, **worker_options: Any) -> None:
        self._order = order
        self._rewind = rewind
        self._samples_streamed = 0
        self._identity = {
            "samples": order.samples,
            "sequence_length": dataset.sequence_length,
            "shuffle_seed": order.seed if order.shuffle else None,
        }
        self._batches = _RankBatches(order)
        # With its own generator, starting a pass draws nothing from the one that dropout uses.
        self._loader = DataLoader(
            dataset, batch_size=None, sampler=self._batches, generator=torch.Generator(), **worker_options
        )

    def __len__(self) -> int:
        return self._order.batches_per_epoch

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        if self._rewind:
            self._samples_streamed = 0
        self._batches.start = self._samples_streamed
        for batch in self._loader:
            # Counted on delivery, since workers read ahead.
            self._samples_streamed += self._order.size_at(self._samples_streamed)
            yield batch

    def state_dict(self) -> dict[str, Any]:
        # Global samples, which outlive a change of batch size or of the number of ranks.
        return {"version": 1, "samples_streamed": self._samples_streamed, "dataset": dict(self._identity)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict.get("version", 1) != 1:
            raise ValueError(
                f"The checkpoint's data position has format version {state_dict['version']}, and this release reads "
                "version 1. Upgrade lightning-wse."
            )
        saved = state_dict.get("dataset")
        if saved == self._identity:
            self._samples_streamed = state_dict["samples_streamed"]
            return
        self._samples_streamed = 0
        warnings.warn(
            f"The saved position is in other data ({saved}) than this ({self._identity}), "
            "so reading starts at the beginning.",
            stacklevel=2,
        )
