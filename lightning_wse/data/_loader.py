"""The loader that knows its place in the data."""

import copy
import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_wse.data._identity import Identity, Outline
from lightning_wse.data._order import SampleOrder, draws


class _RankBatches:
    """This rank's share of one epoch's worth of batches, from `start` on."""

    def __init__(self, order: SampleOrder, pad_last: bool) -> None:
        self.order = order
        self.pad_last = pad_last
        self.start = 0

    def __iter__(self) -> Iterator[list[int]]:
        # Asked here, because a loader may be made before the process group.
        rank, ranks = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
        )
        order = self.order
        if order.batch_size % ranks:
            raise ValueError(f"batch_size={order.batch_size} is global, and must be a multiple of the {ranks} ranks.")
        if not (order.drop_last or self.pad_last) and order.samples % ranks:
            raise ValueError(
                f"The last batch has {order.samples % order.batch_size} samples, which {ranks} ranks "
                "cannot share equally. Set drop_last or pad_last to true."
            )
        batches = itertools.islice(order.batches(self.start), order.batches_per_epoch)
        yield from draws(batches, self.start, rank, ranks, order.batch_size * self.pad_last)


class BatchLoader:
    """Each pass yields `len(loader)` batches, and starts where the last one stopped unless `rewind` is set.

    It wraps a DataLoader, because Lightning would rebuild a subclass around its own distributed sampler.
    """

    def __init__(
        self,
        dataset: Any,
        order: SampleOrder,
        identity: Identity | Outline,
        *,
        pad_last: bool,
        rewind: bool,
        **worker_options: Any,
    ) -> None:
        self._dataset = dataset
        self._order = order
        self._identity = identity
        self._rewind = rewind
        self._worker_options = worker_options
        self._samples_streamed = 0
        self._use(_RankBatches(order, pad_last))
        self._twin: BatchLoader | None = None

    def _use(self, batches: _RankBatches) -> None:
        self._batches = batches
        # With its own generator, starting a pass draws nothing from the one that dropout uses.
        self._loader = DataLoader(
            self._dataset, batch_size=None, sampler=batches, generator=torch.Generator(), **self._worker_options
        )

    @property
    def batch_size(self) -> int:
        """Over all ranks."""
        return self._order.batch_size

    def __len__(self) -> int:
        return self._order.batches_per_epoch

    def __iter__(self) -> Iterator[Any]:
        if self._rewind:
            self._samples_streamed = 0
        self._batches.start = self._samples_streamed
        for batch in self._loader:
            if isinstance(batch, Exception):
                raise batch
            # Counted on delivery, since workers read ahead.
            self._samples_streamed += self._order.size_at(self._samples_streamed)
            yield batch

    def _from_the_start(self) -> Iterator[Any]:
        """The batches from the first on, without end. The loader keeps its own place, even in the middle of a pass."""
        if self._twin is None:
            self._twin = copy.copy(self)
            self._twin._use(copy.copy(self._batches))
        self._twin._rewind, self._twin._samples_streamed = False, 0
        return itertools.chain.from_iterable(itertools.repeat(self._twin))

    def state_dict(self) -> dict[str, Any]:
        # Global samples, which outlive a change of batch size or of the number of ranks.
        return {"version": 1, "samples_streamed": self._samples_streamed, **self._identity.entries()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes a state of its own, or the `dataloader` entry of a Model Zoo checkpoint."""
        difference = self._identity.difference(state_dict)
        self._samples_streamed = 0 if difference else int(state_dict["samples_streamed"])
        if difference:
            message = f"The saved position is in other data ({difference}), so reading starts at the beginning."
            warnings.warn(message, stacklevel=2)

    def _continues(self, state: Any) -> bool:
        """Whether `load_state_dict` would carry on from ``state``."""
        return not self._identity.difference(state)
