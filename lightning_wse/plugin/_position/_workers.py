"""What runs inside a DataLoader's workers: they report their random state, take it back, and outlive a SIGTERM."""

import contextlib
import ctypes
import multiprocessing
import operator
import os
import pickle
import signal
from collections.abc import Callable, Iterator
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, get_worker_info

from lightning_wse.plugin._patching import mixed, swapped
from lightning_wse.plugin._position._memory import Memory
from lightning_wse.plugin._position._random import Generators, set_state, state_of

WorkerStates = dict[int, dict[str, Any]]


class _Shielded:
    """A `worker_init_fn`. A scheduler signals every process of a job, and torch fails a run whose worker has died."""

    def __init__(self, init: Callable[[int], None] | None) -> None:
        self.init = init
        self.needed = multiprocessing.RawValue(ctypes.c_bool, True)

    def __call__(self, worker: int) -> None:
        signal.signal(signal.SIGTERM, self._on_sigterm)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        if self.init is not None:
            self.init(worker)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A copy of the loader gets the user's own function. Shared memory can go only to a worker that is starting.
        return super().__reduce_ex__(protocol) if get_spawning_popen() else (operator.getitem, ([self.init], 0))

    def _on_sigterm(self, *_: object) -> None:
        # After the run, SIGTERM is how Python ends any worker that is left, and it waits for that.
        if not self.needed.value:
            os._exit(0)


@contextlib.contextmanager
def shielded(loader: DataLoader) -> Iterator[None]:
    if isinstance(loader.worker_init_fn, _Shielded):
        yield
        return
    init = _Shielded(loader.worker_init_fn)
    try:
        with swapped(loader, worker_init_fn=init):
            yield
    finally:
        init.needed.value = False


@contextlib.contextmanager
def _sigterm_held_for_forks(loader: DataLoader) -> Iterator[None]:
    """A forked worker inherits the mask, which covers it until its `worker_init_fn` runs."""
    forks = (loader.multiprocessing_context or multiprocessing).get_start_method() == "fork"
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM} if forks else ())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Stamped(NamedTuple):
    batch: Any
    worker: int
    # Pickled, since pinning a batch rebuilds its containers. None if nothing has changed.
    state: bytes | None


class _Reporter:
    """Stands for a loader's `collate_fn`, and its `start` for the `worker_init_fn`."""

    def __init__(self, loader: DataLoader, states: WorkerStates) -> None:
        self._collate = loader.collate_fn
        self._init = loader.worker_init_fn
        self._states = states
        self._sent: dict[str, Any] | None = None

    def start(self, worker: int) -> None:
        if self._init is not None:
            self._init(worker)
        info = get_worker_info()
        assert info is not None
        self._worker = worker
        self._roots = {"dataset": info.dataset, "collate_fn": self._collate}
        self._generators = Generators()
        self._generators.find(**self._roots)
        self._memory = Memory(dataset=info.dataset, in_worker=True)
        if worker in self._states:
            self._generators.restore(self._states[worker]["random"])
            self._memory.restore(self._states[worker]["memory"])

    def __call__(self, samples: Any) -> _Stamped:
        batch = self._collate(samples)
        if self._sent is None:
            self._generators.find(**self._roots)
        state = {"random": self._generators.states(), "memory": self._memory.changes(search=self._sent is None)}
        changed, self._sent = state != self._sent, state
        return _Stamped(batch, self._worker, pickle.dumps(state) if changed else None)


class _Unstamping:
    """Mixed into the iterator of a DataLoader with workers, torch's or torchdata's."""

    _workers_seen: "Workers"

    def _get_data(self) -> Any:
        index, data = super()._get_data()  # type: ignore[misc]
        # torchdata sends a tuple that starts with the batch.
        stamped = data[0] if type(data) is tuple and data else data
        if isinstance(stamped, _Stamped) and stamped.state:
            self._workers_seen.received[stamped.worker] = stamped.state
        return index, data

    def _process_data(self, *args: Any) -> Any:
        stamped = super()._process_data(*args)  # type: ignore[misc]
        if not isinstance(stamped, _Stamped):
            # Something else started these workers, such as an early call of torchdata's `state_dict`.
            return stamped
        if stamped.state:
            self._workers_seen.deliver({stamped.worker: stamped.state})
        return stamped.batch


class Workers:
    """The state of each worker after the last batch of its that was delivered. They are all ahead of that."""

    def __init__(self) -> None:
        self.states: WorkerStates = {}
        self.received: dict[int, bytes] = {}
        # The generator that the workers' seed came from, just before it did.
        self.seed: bytes | None = None
        self._restored = False

    def deliver(self, states: dict[int, bytes]) -> None:
        self.states = self.states | {worker: pickle.loads(state) for worker, state in states.items()}

    def restore(self, seed: bytes | None, states: WorkerStates) -> None:
        """For the workers that start next."""
        self.seed, self.states, self._restored = seed, states, seed is not None

    def note_seed(self, loader: DataLoader) -> None:
        if not self._restored:
            self.seed = state_of(loader.generator or torch.default_generator)

    def iterate(self, loader: DataLoader) -> Iterator[Any]:
        if keeps_workers(loader):
            iterator = iter(loader)
            # What they had read ahead is dropped, but has moved their generators on.
            self.deliver(self.received)
            return iterator
        self.received = {}
        changes: dict[str, Any] = {}
        if self._restored:
            changes["generator"] = torch.Generator()
            set_state(changes["generator"], self.seed)
        else:
            self.states = {}
            self.note_seed(loader)
        reporter = _Reporter(loader, self.states)
        changes.update(collate_fn=reporter, worker_init_fn=reporter.start)
        with swapped(loader, **changes), _sigterm_held_for_forks(loader):
            iterator = iter(loader)
        self._restored = False
        if not isinstance(iterator, _Unstamping):
            base: Any = type(iterator)
            iterator.__class__ = mixed(_Unstamping, base)
        vars(iterator)["_workers_seen"] = self
        return iterator

    @property
    def restored(self) -> bool:
        return self._restored


def keeps_workers(loader: DataLoader) -> bool:
    """Whether persistent workers are waiting for the next pass, which then draws no seed for them."""
    return loader.persistent_workers and isinstance(loader._iterator, _Unstamping)
