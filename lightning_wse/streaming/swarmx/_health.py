"""Ends every rank when one fails, and tells each of them why."""

import os
import sys
import threading
import traceback

import torch
import torch.distributed as dist

from lightning_wse.streaming.swarmx._groups import Group

_TICK_SECONDS = 0.25
# Time for a rank to meet the same error by itself, which its caller may want to catch.
GRACE_SECONDS = 10.0


class Health:
    """A thread on each rank compares notes with the others until all have finished or one has failed."""

    def __init__(self, group: Group) -> None:
        self.failure: str | None = None  # Of another rank.
        self._group = group
        self._own_failure: str | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="wse-health", daemon=True)
        self._thread.start()

    def finish(self, patience: float | None = None) -> None:
        """Wait for the other ranks to finish too."""
        self._ended.set()
        self._thread.join(patience)

    def fail(self, error: BaseException) -> None:
        """Tell the other ranks, before this process's exit shows them a broken connection."""
        self._own_failure = f"Rank {self._group.rank} failed:\n{''.join(traceback.format_exception(error))}"
        self.finish(GRACE_SECONDS)

    def _watch(self) -> None:
        try:
            self.failure = self._compare_notes()
        except RuntimeError as error:
            self.failure = (
                f"Another rank ended without a word, as it does when it is killed or runs out of memory.\n{error}"
            )
        # The main thread may be inside a collective, where no exception can reach it.
        if self.failure is not None and not self._ended.wait(GRACE_SECONDS):
            print(f"Rank {self._group.rank} stops. {self.failure}", file=sys.stderr, flush=True)
            os._exit(1)

    def _compare_notes(self) -> str | None:
        while True:
            ended = self._ended.wait(_TICK_SECONDS)
            counts = torch.tensor([not ended, ended and self._own_failure is not None], dtype=torch.int32)
            dist.all_reduce(counts, group=self._group.handle)
            running, failed = counts.tolist()
            if failed:
                reports = self._group.gather(self._own_failure)
                del reports[self._group.rank]
                return next(filter(None, reports), None)
            if not running:
                return None
