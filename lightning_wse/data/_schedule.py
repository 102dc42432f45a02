"""Batch sizes that change with the step, and the samples that each step reads."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

from torch.utils.data import Sampler

from lightning_wse._checks import check_at_least
from lightning_wse._schema import Checked, filled
from lightning_wse.data._order import SampleOrder, draws


@dataclasses.dataclass(frozen=True)
class ScheduleStep(Checked):
    """`value` holds from the step `start`, counted from 0, until the next entry."""

    start: int
    value: int


Sizes = int | Sequence[ScheduleStep | Mapping[str, int]]


class BatchSchedule:
    """``name`` is that of the setting, for messages."""

    def __init__(self, sizes: Sizes, name: str = "batch_size") -> None:
        if not isinstance(sizes, (list, tuple)):
            check_at_least(1, **{name: sizes})
        given = sizes if isinstance(sizes, Sequence) else [ScheduleStep(0, sizes)]
        steps = [each if isinstance(each, ScheduleStep) else filled(ScheduleStep, each, name) for each in given]
        self.starts, self.sizes = [each.start for each in steps], [each.value for each in steps]
        if self.starts[:1] != [0] or self.starts != sorted(set(self.starts)):
            raise ValueError(
                f"{name}: its entries start at the steps {self.starts!r:.200}. List them in rising order, from step 0."
            )
        check_at_least(1, **{f"{name}[{index}].value": size for index, size in enumerate(self.sizes)})
        self._name = name

    def size_at(self, step: int) -> int:
        return self.sizes[bisect.bisect_right(self.starts, step) - 1]

    def samples_before(self, step: int) -> int:
        spans = itertools.pairwise([*(min(start, step) for start in self.starts), step])
        return sum((end - start) * size for (start, end), size in zip(spans, self.sizes, strict=True))

    def check_shared(self, replicas: int, micro_batch_size: int | None = None) -> None:
        unit = replicas * (micro_batch_size or 1)
        for size in self.sizes:
            if size % unit:
                parts = f" in micro-batches of {micro_batch_size}" if micro_batch_size else ""
                raise ValueError(
                    f"{self._name}: {replicas} replica{'s' * (replicas > 1)} cannot take a batch of {size}{parts}. "
                    f"Make each size a multiple of {unit}."
                )

    def shares(self, order: SampleOrder, steps: range, position: int, rank: int, replicas: int) -> Iterator[list[int]]:
        """One replica's part of each step's batch, the first of which starts at ``position``."""
        return draws(order.batches(position, map(self.size_at, steps)), position, rank, replicas)


def order_of(samples: int, seed: int | None) -> SampleOrder:
    return SampleOrder(samples=samples, batch_size=1, shuffle=seed is not None, seed=seed or 0, drop_last=True)


class ScheduledBatchSampler(Sampler[list[int]]):
    """A `batch_sampler` with one batch for each step of a run. Each follows the last, from one epoch into the next.

    Args:
        num_samples: The length of the dataset.
        batch_size: Over all replicas. A number, or entries with `start` and `value`.
        num_steps: The number of batches.
        seed: Epoch e is shuffled with this seed plus e. None keeps the dataset's order.
        rank: Which replica's share this is.
        num_replicas: How many share each batch.
    """

    def __init__(
        self,
        num_samples: int,
        batch_size: Sizes,
        num_steps: int,
        *,
        seed: int | None = None,
        rank: int = 0,
        num_replicas: int = 1,
    ) -> None:
        check_at_least(1, num_samples=num_samples, num_steps=num_steps, num_replicas=num_replicas)
        check_at_least(0, seed=seed or 0, rank=rank)
        if rank >= num_replicas:
            raise ValueError(f"rank is {rank}, and must be below num_replicas, which is {num_replicas}.")
        self._schedule = BatchSchedule(batch_size)
        self._schedule.check_shared(num_replicas)
        self._order, self._steps, self._share = order_of(num_samples, seed), range(num_steps), (rank, num_replicas)

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[list[int]]:
        return self._schedule.shares(self._order, self._steps, 0, *self._share)
