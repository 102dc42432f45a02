"""A background thread whose failures reach the caller."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock
from typing import Any


class Worker:
    """Runs jobs in order. The exception of a job that nobody waits for is raised by a later call."""

    def __init__(self, name: str) -> None:
        self._name = f"wse-{name}"
        self._executor: ThreadPoolExecutor | None = None
        self._jobs: deque[Future[None]] = deque()
        self._lock = Lock()

    @property
    def backlog(self) -> int:
        return sum(not job.done() for job in list(self._jobs))

    def submit(self, function: Callable[..., None], *args: Any) -> Future[None]:
        with self._lock:
            while self._jobs and self._jobs[0].done():
                self._jobs.popleft().result()
            if self._executor is None:
                self._executor = ThreadPoolExecutor(1, self._name)
            self._jobs.append(self._executor.submit(function, *args))
            return self._jobs[-1]

    def drain(self) -> None:
        with self._lock:
            while self._jobs:
                self._jobs.popleft().result()

    def abandon(self) -> None:
        """Forget every job, without waiting for the one in hand."""
        self._jobs.clear()
        if self._executor is not None:
            self._executor.shutdown(wait=False, cancel_futures=True)
            self._executor = None

    def close(self) -> None:
        """End the thread. A later job starts another."""
        try:
            self.drain()
        finally:
            self._jobs.clear()
            if self._executor is not None:
                self._executor.shutdown(cancel_futures=True)
                self._executor = None
