"""Which samples make up each batch."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

PADDING = -1  # In the place of a sample's number: zeros, which the loss mask leaves out.


def bounds_of(size: int, rank: int, ranks: int) -> tuple[int, int]:
    return size * rank // ranks, size * (rank + 1) // ranks


class Draw(list[int]):
    """One rank's samples of the batch ``whole``, which starts at ``position`` in the stream."""

    def __init__(self, whole: Iterable[int], position: int, rank: int = 0, ranks: int = 1) -> None:
        self.whole, self.position, self.rank, self.ranks = list(whole), position, rank, ranks
        super().__init__(self.whole[slice(*bounds_of(len(self.whole), rank, ranks))])


def draws(batches: Iterable[list[int]], position: int, rank: int, ranks: int, fill_to: int = 0) -> Iterator[Draw]:
    for batch in batches:
        yield Draw(batch + [PADDING] * (fill_to - len(batch)), position, rank, ranks)
        position += len(batch)


@dataclass(frozen=True, kw_only=True)
class SampleOrder:
    """Model Zoo's epochs laid end to end, so that one count of samples is a position in any of them."""

    samples: int
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    available: int | None = None  # The samples in the data, if `num_samples` gives an epoch another length.

    @property
    def batches_per_epoch(self) -> int:
        whole, remainder = divmod(self.samples, self.batch_size)
        return whole + (remainder > 0 and not self.drop_last)

    def size_at(self, position: int) -> int:
        """The size of the batch that starts there. With `drop_last` a batch runs on into the next epoch."""
        return self.batch_size if self.drop_last else min(self.batch_size, self.samples - position % self.samples)

    def batches(self, position: int, sizes: Iterable[int] | None = None) -> Iterator[list[int]]:
        """The batches from `position` on: one for each of ``sizes``, or else without end."""
        shuffled_epoch, permutation = -1, torch.empty(0)
        for given in itertools.repeat(0) if sizes is None else sizes:
            batch: list[int] = []
            size = given or self.size_at(position)
            while len(batch) < size:
                epoch, start = divmod(position, self.samples)
                stop = min(start + size - len(batch), self.samples)
                if self.shuffle and epoch != shuffled_epoch:
                    shuffled_epoch, permutation = epoch, self._shuffled(epoch)
                batch += permutation[start:stop].tolist() if self.shuffle else range(start, stop)
                position += stop - start
            yield batch

    def _shuffled(self, epoch: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(self.seed + epoch)
        available = self.available or self.samples
        drawn = torch.randperm(available, generator=generator, device="cpu")
        if self.samples <= available:
            return drawn[: self.samples]
        # Whole copies of the data and a random part of one more, all shuffled together.
        copies = torch.arange(available, device="cpu").repeat((self.samples - 1) // available)
        return torch.cat((copies, drawn))[torch.randperm(self.samples, generator=generator, device="cpu")]
