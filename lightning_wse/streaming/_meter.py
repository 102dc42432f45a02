"""What the engine counts about itself."""

import contextlib
import threading
import time
from collections.abc import Iterator

from lightning_wse.streaming._trace import Trace, Work


class Meter:
    """With ``whole``, it meters one share of the budget, and its resident bytes count there too."""

    def __init__(self, whole: "Meter | None" = None) -> None:
        self._whole = whole
        self.resident = 0
        self.peak_resident = 0
        self.streamed_in = 0
        self.streamed_out = 0
        self.stall_seconds = 0.0
        self.idle_seconds = 0.0  # The part of the stalls in which the thread was not running.
        self.trace = Trace()
        # Reentrant, because the garbage collector can report freed memory in the middle of a call.
        self._lock = threading.RLock()

    def count(self, *, resident: int = 0, streamed_in: int = 0, streamed_out: int = 0) -> None:
        with self._lock:
            self.resident += resident
            self.peak_resident = max(self.peak_resident, self.resident)
            self.streamed_in += streamed_in
            self.streamed_out += streamed_out
        if self._whole is not None:
            self._whole.count(resident=resident)

    @contextlib.contextmanager
    def stalled(self, work: Work = "read") -> Iterator[None]:
        start, busy = time.perf_counter(), time.thread_time()
        try:
            with self.trace.span(work):
                yield
        finally:
            seconds = time.perf_counter() - start
            self.stall_seconds += seconds
            self.idle_seconds += seconds - (time.thread_time() - busy)
