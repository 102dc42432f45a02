"""Reads the samples of a loader in other batches than its own."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SequentialSampler

from lightning_wse.data._identity import Outline
from lightning_wse.data._loader import BatchLoader
from lightning_wse.data._order import SampleOrder, draws
from lightning_wse.data._schedule import BatchSchedule, order_of

# A run is one epoch that `max_steps` ends. With a true length, a run that is extended would have another loader.
_ENDLESS = 2**31 - 1
_KEPT = (
    *("num_workers", "prefetch_factor", "persistent_workers", "worker_init_fn", "multiprocessing_context"),
    *("collate_fn", "pin_memory", "timeout"),
)


def obstacle(loader: Any) -> str | None:
    """Why its samples cannot be batched anew, if they cannot."""
    if isinstance(loader, BatchLoader):
        return None
    if not isinstance(loader, DataLoader):
        return f"it is a {type(loader).__name__}, and not a DataLoader"
    if isinstance(loader.dataset, IterableDataset):
        return "its dataset is an IterableDataset"
    if type(loader.batch_sampler) is not BatchSampler:
        return "it makes its batches itself"
    sampler = loader.batch_sampler.sampler
    is_shuffle = type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source)
    return None if is_shuffle or type(sampler) is SequentialSampler else f"it has a {type(sampler).__name__}"


@dataclasses.dataclass
class _Indices:
    """A sampler whose batches are decided anew for each pass, even for workers that live on."""

    batches: Callable[[], Iterable[list[int]]]

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.batches())


class _Rebatched:
    """It wraps a DataLoader, because Lightning would rebuild a subclass around its own distributed sampler."""

    def __init__(self, loader: BatchLoader | DataLoader, rank: int, replicas: int) -> None:
        self._share = rank, replicas
        # With its own generator, starting a pass draws nothing from the one that dropout uses.
        self._generator = torch.Generator()
        if isinstance(loader, BatchLoader):
            self.dataset: Any = loader._dataset
            options = {"batch_size": None, "sampler": _Indices(self._batches), **loader._worker_options}
        else:
            self.dataset = loader.dataset
            options = {"batch_sampler": _Indices(self._batches), **{name: getattr(loader, name) for name in _KEPT}}
        self._loader = DataLoader(self.dataset, generator=self._generator, **options)

    def _batches(self) -> Iterable[list[int]]:
        raise NotImplementedError

    def _read(self, seed: int) -> Iterator[Any]:
        self._generator.manual_seed(seed * self._share[1] + self._share[0])
        for batch in self._loader:
            if isinstance(batch, Exception):
                raise batch
            yield batch


class EvaluationLoader(_Rebatched):
    """Every sample once. The last batch may be short, or may take in a remainder too small to share."""

    def __init__(self, loader: BatchLoader | DataLoader, size: int, rank: int, replicas: int) -> None:
        super().__init__(loader, rank, replicas)
        self._order = loader._order if isinstance(loader, BatchLoader) else order_of(len(self.dataset), None)
        samples, self.batch_size = self._order.samples, size * replicas
        if samples < replicas:
            raise ValueError(f"the evaluation data has {samples} samples, and each of {replicas} replicas needs one.")
        self._length = (samples - replicas) // self.batch_size + 1

    def __len__(self) -> int:
        return self._length

    def _batches(self) -> Iterable[list[int]]:
        last = self._order.samples - (self._length - 1) * self.batch_size
        sizes = itertools.chain(itertools.repeat(self.batch_size, self._length - 1), [last])
        return draws(self._order.batches(0, sizes), 0, *self._share)

    def __iter__(self) -> Iterator[Any]:
        return self._read(0)


class TrainingLoader(_Rebatched):
    """One batch for each step. Until it has read or loaded anything, its place follows from ``current_step()``."""

    def __init__(
        self,
        loader: BatchLoader | DataLoader,
        schedule: BatchSchedule,
        seed: int | None,
        current_step: Callable[[], int],
        rank: int,
        replicas: int,
    ) -> None:
        super().__init__(loader, rank, replicas)
        self._schedule, self._current_step = schedule, current_step
        self._order: SampleOrder = (
            loader._order if isinstance(loader, BatchLoader) else order_of(len(self.dataset), seed)
        )
        self._identity = loader._identity if isinstance(loader, BatchLoader) else Outline(self._order)
        self._reached: tuple[int, int] | None = None
        if not self._order.samples:
            raise ValueError("the training data has no samples.")

    @property
    def _place(self) -> tuple[int, int]:
        """The next step, and the samples before it."""
        return self._reached or (step := self._current_step(), self._schedule.samples_before(step))

    def __len__(self) -> int:
        return _ENDLESS

    def _batches(self) -> Iterable[list[int]]:
        step, position = self._place
        return self._schedule.shares(self._order, range(step, _ENDLESS), position, *self._share)

    def __iter__(self) -> Iterator[Any]:
        step, position = self._reached = self._place
        for batch in self._read(step):
            # Counted on delivery, since workers read ahead.
            step, position = self._reached = step + 1, position + self._schedule.size_at(step)
            yield batch

    def state_dict(self) -> dict[str, Any]:
        step, position = self._place
        return {"version": 1, "step": step, "samples_streamed": position, **self._identity.entries()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Also takes the state of the loader that it wraps. A phase that counts from 0 starts the schedule again."""
        step = min(state_dict.get("step", _ENDLESS), self._current_step())
        difference = self._identity.difference(state_dict)
        self._reached = step, 0 if difference else int(state_dict["samples_streamed"])
        if difference:
            message = f"The saved position is in other data ({difference}), so reading starts at the beginning."
            warnings.warn(message, stacklevel=2)
