"""Decides which parts of the disk tier are in memory."""

import contextlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from lightning_wse.streaming import _libc
from lightning_wse.streaming._errors import MemoryXError
from lightning_wse.streaming._heap import Heap
from lightning_wse.streaming._libc import Advice
from lightning_wse.streaming._meter import Meter
from lightning_wse.streaming._order import Order
from lightning_wse.streaming._segment import HUGE_PAGE
from lightning_wse.streaming._sizes import KIB, MIB
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import Span, span_of
from lightning_wse.streaming._worker import Worker

if TYPE_CHECKING:
    from lightning_wse.streaming._norms import Norms

# What is read ahead waits in the kernel's file cache, so it does not count against the budget.
READ_AHEAD = 128 * MIB
# The kernel maps this much around any fault, so residency cannot be finer.
_FAULT_AROUND = 64 * KIB
_SWEEP_ABOVE = 8 * MIB
_SWEEP_SECONDS = 0.001
_MOST_QUEUED_READS = 256


def suits_huge_pages(budget: int) -> bool:
    return budget >= 16 * HUGE_PAGE


class Pager:
    """Keeps the most recently used frames of the store mapped, within a budget.

    A frame that is dropped too early is faulted back in, so nothing here can change a result.
    Dropped frames are written back by the kernel, while compute goes on.
    """

    def __init__(self, store: Store, budget: int, meter: Meter) -> None:
        self.heap = Heap()
        self._store = store
        self._meter = meter
        self._frame = HUGE_PAGE if suits_huge_pages(budget) else _FAULT_AROUND
        # The reader maps one frame of its own at a time.
        self._capacity = max(budget // self._frame - 1, 0)
        self.capacity_bytes = self._capacity * self._frame
        self._resident: OrderedDict[int, bool] = OrderedDict()  # Whether each frame is mapped for writing.
        # The storages whose order of use is learned. Gradients and activations change address from step to step.
        self.weights: set[int] = set()
        # Set during a step whose norms are wanted.
        self.norms: Norms | None = None
        self._order: Order[Span] = Order(READ_AHEAD)
        self._lock = threading.RLock()
        self._reader = Worker("read-ahead")
        self._sweeper = Worker("sweep")

    def use(self, read: Sequence[Tensor], written: Sequence[Tensor] = (), learn: bool = True) -> bool:
        """Make tensors of the store resident. False, with nothing done, if together they exceed the budget."""
        if self._store.on_disk and not self._make_resident(read, written, learn):
            return False
        if (norms := self.norms) is not None:
            norms.before(read, written)
        return True

    def _make_resident(self, read: Sequence[Tensor], written: Sequence[Tensor], learn: bool) -> bool:
        wanted = [self._frames(span_of(tensor)) for tensor in (*read, *written)]
        with self._lock:
            if learn:
                self._learn(read)
            frames: dict[int, bool] = {}
            for index, numbers in enumerate(wanted):
                if len(numbers) > self._capacity:
                    return False
                frames.update(dict.fromkeys(numbers, index >= len(read)))
            if len(frames) > self._capacity:
                return False
            self._admit(frames)
        return True

    def _frames(self, span: Span) -> range:
        return range(span[0] // self._frame, (span[1] - 1) // self._frame + 1)

    def _learn(self, read: Sequence[Tensor]) -> None:
        for tensor in read:
            if tensor.untyped_storage().data_ptr() in self.weights:
                start, end = span_of(tensor)
                for span in self._order.observe((start, end), end - start):
                    self._read_ahead(span)

    def _admit(self, frames: dict[int, bool]) -> None:
        resident = self._resident
        absent = 0
        missing: dict[bool, list[int]] = {False: [], True: []}
        for frame, write in frames.items():
            writable = resident.get(frame)
            if writable is None:
                absent += 1
            else:
                resident.move_to_end(frame)
            if writable is None or write > writable:
                missing[write].append(frame)
        if not (missing[False] or missing[True]):
            return
        self._evict(len(resident) + absent - self._capacity)
        self._meter.count(resident=absent * self._frame, streamed_in=absent * self._frame)
        with self._meter.stalled():
            for write, numbers in missing.items():
                resident.update(dict.fromkeys(numbers, write))
                for start, end in self._runs(numbers):
                    self._populate(start, end, Advice.POPULATE_WRITE if write else Advice.POPULATE_READ)
        self.heap.check()

    def _evict(self, count: int) -> None:
        victims = dict(self._resident.popitem(last=False) for _ in range(count))
        with self._meter.trace.span("write-back") if any(victims.values()) else contextlib.nullcontext():
            for start, end in self._runs(victims):
                self._store.release(start, end)
        self._meter.count(resident=-len(victims) * self._frame, streamed_out=sum(victims.values()) * self._frame)

    def _runs(self, frames: Iterable[int]) -> Iterator[Span]:
        for _, group in itertools.groupby(enumerate(sorted(frames)), key=lambda pair: pair[1] - pair[0]):
            run = [frame for _, frame in group]
            yield run[0] * self._frame, (run[-1] + 1) * self._frame

    def _populate(self, start: int, end: int, advice: Advice) -> None:
        """One call is faster than a fault for each page, and a disk error comes back as a code, not as SIGBUS."""
        try:
            _libc.advise(start, end - start, advice)
        except OSError as error:
            raise MemoryXError(
                f"MemoryX cannot use its scratch file in {str(self._store.folder)!r} ({error.strerror}). "
                "The disk may be full or failing: check it, or set memoryx_dir to another."
            ) from None

    def read_ahead(self, tensors: Iterable[Tensor]) -> None:
        """Start reading tensors that will be needed soon."""
        if self._store.on_disk:
            for tensor in tensors:
                if self._store.holds(tensor):
                    self._read_ahead(span_of(tensor))

    def reading_ahead(
        self, sizes: Sequence[int], tensors: Callable[[int], Iterable[Tensor]], window: int
    ) -> Iterator[int]:
        """Yield each index of a job whose order is known, with the next ``window`` bytes on their way."""
        frontier = ahead = 0
        for index, nbytes in enumerate(sizes):
            while self._store.on_disk and frontier < len(sizes) and ahead < window:
                self.read_ahead(tensors(frontier))
                ahead += sizes[frontier]
                frontier += 1
            yield index
            ahead -= nbytes

    def _read_ahead(self, span: Span) -> None:
        start, end = span[0], min(span[1], span[0] + 4 * READ_AHEAD)
        # While the state fits in the file cache, waking a thread would only take time from compute.
        cached = all(_libc.is_cached(address) for address in (start, (start + end) // 2, end - 1))
        if not cached and self._reader.backlog < _MOST_QUEUED_READS:
            self._reader.submit(self._read, (start, end))

    def _read(self, span: Span) -> None:
        segment = self._store.segment_at(span[0])  # Held, so that the range stays mapped.
        if segment is None:
            return
        for frame in self._frames((span[0], min(span[1], segment.end))):
            start, end = frame * self._frame, (frame + 1) * self._frame
            self._populate(start, end, Advice.POPULATE_READ)
            if frame not in self._resident:
                segment.release(start, end)

    def holding(
        self, read: Sequence[Tensor], written: Sequence[Tensor] = (), learn: bool = True
    ) -> contextlib.AbstractContextManager[None]:
        """Bound the memory that one operation on these tensors of the store takes, whatever their size."""
        return self.writing(written) if self.use(read, written, learn) else self.sweeping(read, written)

    def writing(self, written: Sequence[Tensor]) -> contextlib.AbstractContextManager[None]:
        """Around the operation that ``use`` has made room for."""
        norms = self.norms
        return contextlib.nullcontext() if norms is None else norms.writing(written)

    def _ranges(self, tensors: Iterable[Tensor]) -> list[Span]:
        spans = [self._frames(span_of(tensor)) for tensor in tensors]
        return [(frames.start * self._frame, frames.stop * self._frame) for frames in spans]

    def sweeps_behind(self, tensors: Iterable[Tensor]) -> bool:
        """Whether ``sweeping`` drops pages while the operation still runs, and not only after it."""
        return sum(end - start for start, end in self._ranges(tensors)) > _SWEEP_ABOVE

    @contextlib.contextmanager
    def sweeping(self, read: Sequence[Tensor], written: Sequence[Tensor] = ()) -> Iterator[None]:
        """Drop pages behind an operation that touches more than the budget.

        The operation runs whole, on its usual kernel, so its result is the usual one.
        """
        ranges = self._ranges((*read, *written))
        behind = self.sweeps_behind((*read, *written))
        if (norms := self.norms) is not None:
            norms.forget(written) if behind else norms.before(read, written)
        with self._lock:
            self._evict(len(self._resident))
        sizes = [sum(tensor.nbytes for tensor in tensors) for tensors in (read, written)]
        self._meter.count(streamed_in=sum(sizes), streamed_out=sizes[1])
        done = threading.Event()
        job = None
        if behind:
            job = self._sweeper.submit(self._sweep, ranges, _libc.resident_memory()[1], done)
        try:
            with self.writing(() if behind else written):
                yield
        finally:
            done.set()
            for start, end in ranges:
                self._store.release(start, end)
        if job is not None:
            job.result()
        self.heap.check()

    def _sweep(self, ranges: list[Span], floor: int, done: threading.Event) -> None:
        while not done.wait(_SWEEP_SECONDS):
            if _libc.resident_memory()[1] > floor + self.capacity_bytes // 2:
                for start, end in ranges:
                    self._store.release(start, end)

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Copy into the store, for callers that the paging mode does not see."""
        with self.holding([source] if self._store.holds(source) else [], [target], learn=False):
            target.copy_(source)

    def release_strays(self) -> None:
        """Drop the pages that were touched out of sight, such as through NumPy."""
        with self._lock:
            position = 0
            for start, end in self._runs(self._resident):
                self._store.release(position, start)
                position = end
            self._store.release(position)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._store.release)
            stack.callback(self._sweeper.close)
            stack.callback(self._reader.close)
            with self._lock:
                self._evict(len(self._resident))
