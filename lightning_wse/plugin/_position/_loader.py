"""One loader's place in its data."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DataLoader, IterableDataset

from lightning_wse.plugin._patching import swapped
from lightning_wse.plugin._position._memory import Changes, Memory
from lightning_wse.plugin._position._parts import is_a, parts_of
from lightning_wse.plugin._position._random import Generators, Tape
from lightning_wse.plugin._position._workers import Workers, WorkerStates, keeps_workers, shielded

Mark = dict[str, Any]


class Position:
    """Stands for a loader, and yields exactly what it yields. There are three ways back to a `mark`:

    - a stateful loader is given its own state;
    - a DataLoader over a map-style dataset repeats its sampler's draws, and loads nothing;
    - any other loader is read again from the start of the pass.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.stateful = all(callable(getattr(loader, name, None)) for name in ("state_dict", "load_state_dict"))
        # Persistent workers that a look at the data has already started are out of reach.
        started = getattr(loader, "_iterator", None) is not None
        followed = (_is_stock(loader) or _is_torchdata(loader)) and not (loader.persistent_workers and started)
        self._indexed = followed and not self.stateful and not isinstance(loader.dataset, IterableDataset)
        self._workers = Workers() if followed and loader.num_workers else None
        self._pools = _loaders_with_workers(loader)
        self.persistent = any(pool.persistent_workers for pool in self._pools)
        self.generators = Generators()
        self.generators.find(loader=loader)
        # A stateful loader answers for itself, but torchdata's knows nothing of a dataset's `set_epoch`.
        dataset = loader.dataset if _is_torchdata(loader) else None
        self.memory = Memory(dataset=dataset) if self.stateful else Memory(loader=loader)
        self._shields = contextlib.ExitStack()
        for pool in self._pools:
            self._shields.enter_context(shielded(pool))
        self._indices = _Indices(self.generators)
        self._tape = Tape(self.generators)
        self._count = 0
        self._ended = False
        self._memory_at_start: Changes = {}
        self._anchor: tuple[int, WorkerStates] = (0, {})
        self._destination: Mapping[str, Any] | None = None
        self._followed: Mark | None = None

    def close(self) -> None:
        self._shields.close()
        # Persistent workers end when their loader is freed, which a cycle through their sampler would put off.
        self.generators.find()

    @property
    def length(self) -> int | None:
        return sized_len(self.loader)

    @property
    def unordered(self) -> bool:
        return any(not pool.in_order for pool in self._pools)

    def __len__(self) -> int:
        return len(self.loader)

    def mark(self) -> Mark:
        """The place after the last batch that was delivered."""
        workers = self._workers
        return self._followed or {
            "count": self._count,
            "exhausted": self._ended or self._count == self.length,
            "state": copy.deepcopy(self.loader.state_dict()) if self.stateful else None,
            "tape": (self._indices.tape if self._indexed else self._tape).state_dict(),
            "memory": self._memory_at_start,
            "workers": workers and {"seed": workers.seed, "states": workers.states, "anchor": self._anchor},
        }

    def seek(self, mark: Mapping[str, Any]) -> None:
        """Makes the next pass carry on from ``mark``."""
        self._destination = mark

    def follow(self, mark: Mark) -> None:
        """Makes the next pass the one after that of ``mark``. Only persistent workers remember the latter."""
        self._followed = mark
        if not self.persistent:
            return
        if self._workers is None:
            next(iter(self.loader), None)
        elif mark["workers"] and mark["exhausted"]:
            self._workers.restore(mark["workers"]["seed"], mark["workers"]["states"])
        elif mark["workers"] and mark["workers"]["seed"]:
            self.seek(mark)
            iter(self)

    def __iter__(self) -> Iterator[Any]:
        mark, self._destination = self._destination, None
        self._count, self._ended, self._followed = 0, False, None
        self.generators.find(loader=self.loader)
        if mark is not None:
            self._rewind(mark)
        self._memory_at_start = self.memory.changes()
        self._tape = Tape(self.generators, mark and mark["tape"])
        if self._indexed:
            self._indices.saved, self._indices.skip = mark and mark["tape"], self._count
            iterator = self._iterate_indices()
        else:
            with self._tape.step():
                iterator = self.iterate()
        self._anchor = (self._count, self._workers.states if self._workers else {})
        batches = _Pass(self, iterator)
        if mark is not None:
            for _ in itertools.islice(batches, mark["count"] - self._count):
                pass
            self._tape.stop_playing()
            self._indices.tape.stop_playing()
            batches.may_restart = self.stateful and not self._count
        return batches

    def _rewind(self, mark: Mapping[str, Any]) -> None:
        """Goes as far towards ``mark`` as is possible without loading anything."""
        if self.stateful:
            self.loader.load_state_dict(copy.deepcopy(mark["state"]))
        elif self.persistent and self._workers is None:
            next(iter(self.loader), None)
        if mark["memory"] is not None:
            self.memory.restore(mark["memory"])
        if self.stateful or self._indexed:
            self._count = mark["count"]
        if self._workers and mark["workers"]:
            self._count, states = mark["workers"]["anchor"]
            self._workers.restore(mark["workers"]["seed"], states)

    def iterate(self) -> Iterator[Any]:
        return self._workers.iterate(self.loader) if self._workers else iter(self.loader)

    def _iterate_indices(self) -> Iterator[Any]:
        loader, workers, indices = self.loader, self._workers, self._indices
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        indices.sampler = getattr(loader, name)
        # torch starts the sampler once, draws the workers' seed, and then starts the sampler again.
        starts_twice = workers is not None and not keeps_workers(loader)
        indices.skips_false_start = starts_twice and workers is not None and workers.restored
        indices.on_seed = self._after_false_start if starts_twice else None
        with swapped(loader, **{name: indices}):
            return self.iterate()

    def _after_false_start(self) -> None:
        assert self._workers is not None
        self._workers.note_seed(self.loader)
        self._memory_at_start = self.memory.changes(search=False)

    def take(self, iterator: Iterator[Any]) -> Any:
        # Workers draw from their own generators, and a stateful loader answers for itself.
        taped = not (self._indexed or self.stateful or self._workers)
        try:
            with self._tape.step() if taped else contextlib.nullcontext():
                batch = next(iterator)
        except StopIteration:
            self._ended = True
            raise
        self._count += 1
        if self._count == 1:
            self.generators.find(loader=self.loader)
        # A new iterator gives its first batch to worker 0, so it can take over only after a whole round.
        if self._workers and (self.stateful or (self._indexed and self._count % self.loader.num_workers == 0)):
            self._anchor = (self._count, self._workers.states)
        return batch


class _Pass:
    def __init__(self, position: Position, iterator: Iterator[Any]) -> None:
        self._position = position
        self._iterator = iterator
        self.may_restart = False

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        may_restart, self.may_restart = self.may_restart, False
        try:
            return self._position.take(self._iterator)
        except StopIteration:
            if not may_restart:
                raise
        # A loader written as a generator reports the end of the last pass until its first batch of the next.
        self._iterator = self._position.iterate()
        return next(self)


class _Indices:
    """Stands for a DataLoader's sampler of batches, and tapes its draws."""

    sampler: Any

    def __init__(self, generators: Generators) -> None:
        self._generators = generators
        self.tape = Tape(generators)
        self.saved: Mapping[str, Any] | None = None
        self.skip = 0
        self.skips_false_start = False
        self.on_seed: Callable[[], None] | None = None

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        on_seed, self.on_seed = self.on_seed, None
        if on_seed is not None:
            unused = iter(() if self.skips_false_start else self.sampler)
            on_seed()
            return unused
        self.tape = tape = Tape(self._generators, self.saved)
        with tape.step():
            indices = _taped(iter(self.sampler), tape)
        for _ in itertools.islice(indices, self.skip):
            pass
        self.saved, self.skip = None, 0
        return indices


def _taped(iterator: Iterator[Any], tape: Tape) -> Iterator[Any]:
    while True:
        with tape.step():
            try:
                index = next(iterator)
            except StopIteration:
                return
        yield index


def _is_stock(loader: object) -> bool:
    """Whether each batch comes from one draw of the sampler, by torch's own iterators."""
    methods = ("__iter__", "_get_iterator", "_index_sampler")
    return all(getattr(type(loader), name, None) is getattr(DataLoader, name) for name in methods)


def _is_torchdata(loader: object) -> bool:
    return isinstance(loader, DataLoader) and type(loader).__iter__.__module__.startswith("torchdata.")


def _loaders_with_workers(loader: Any) -> list[DataLoader]:
    inside = (each for part in parts_of(loader=loader).values() for each in part.values())
    return list(dict.fromkeys(each for each in (loader, *inside) if is_a(each, DataLoader) and each.num_workers))
