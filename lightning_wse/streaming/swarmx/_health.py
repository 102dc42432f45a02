"""Ends every rank when one fails, and tells each of them why."""

import atexit
import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator

import torch
import torch.distributed as dist

from lightning_wse.streaming.swarmx._groups import Group

_TICK_SECONDS = 0.25
# Time for a rank to meet the same error by itself, which its caller may want to catch.
GRACE_SECONDS = 10.0


class Health:
    """A thread on each rank compares notes with the others until all have left the run."""

    def __init__(self, group: Group) -> None:
        self.failure: str | None = None  # Of another rank.
        self._group = group
        self._own_failure: str | None = None
        self._is_busy = False
        self._left = threading.Event()
        self._outcome_known = threading.Event()
        self._is_exiting = False
        self._thread = threading.Thread(target=self._watch, name="wse-health", daemon=True)
        atexit.register(self._exit)
        self._thread.start()

    def _exit(self) -> None:
        # A thread that comes out of a collective while Python shuts down aborts the process.
        self._is_exiting = True
        self._thread.join(GRACE_SECONDS)

    def finish(self, patience: float | None = None) -> bool:
        """Wait until the other ranks have finished too, or one has failed. False if neither has happened."""
        self._left.set()
        return self._outcome_known.wait(patience)

    def fail(self, error: BaseException) -> None:
        """Tell the other ranks, before this process's exit shows them a broken connection."""
        self._own_failure = f"Rank {self._group.rank} failed:\n{''.join(traceback.format_exception(error))}"
        self.finish(GRACE_SECONDS)

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Meanwhile no rank is ended for another's failure."""
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    def _watch(self) -> None:
        try:
            self._compare_notes()
        except RuntimeError as error:
            if not self._outcome_known.is_set():
                cause = "Another rank ended without a word, as it does when it is killed or runs out of memory."
                self.failure = f"{cause}\n{error}"
        atexit.unregister(self._exit)
        self._outcome_known.set()
        if self.failure is not None:
            self._left.wait(GRACE_SECONDS)
            self._end_process()

    def _compare_notes(self) -> None:
        deadline = None
        while True:
            # A rank that has left does not pause, and so keeps the pace of those that have not.
            left = self._left.wait(_TICK_SECONDS)
            notes = torch.tensor([not left, self._own_failure is not None, self._is_busy], dtype=torch.int32)
            dist.all_reduce(notes, group=self._group.handle)
            running, failed, busy = notes.tolist()
            if failed and deadline is None:
                reports = self._group.gather(self._own_failure)
                del reports[self._group.rank]
                self.failure = next(filter(None, reports), None)
                self._outcome_known.set()
            if not running or self._is_exiting:
                return
            if failed and (deadline is None or busy):
                deadline = time.monotonic() + GRACE_SECONDS
            if deadline is not None and time.monotonic() > deadline:
                self._end_process()

    def _end_process(self) -> None:
        """The main thread may be inside a collective, where no exception can reach it."""
        if not self._left.is_set() and not self._is_busy:
            print(f"Rank {self._group.rank} stops. {self.failure}", file=sys.stderr, flush=True)
            os._exit(1)
