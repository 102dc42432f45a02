"""Runs a job's stages on several processes, in order and with little in flight."""

import collections
import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from lightning_wse.data._preprocess._job import Block, Job

Stage = Callable[[str, Iterable[Block]], Iterator[Block]]
_job: Job


@contextlib.contextmanager
def working(job: Job, processes: int) -> Iterator[Stage]:
    """Gives a function that maps one of the job's methods over blocks."""
    if processes == 1:
        yield lambda method, blocks: map(getattr(job, method), blocks)
        return
    # Forked, so that no worker imports torch or loads the tokenizer again.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start, (job, os.getpid()))

    def stage(method: str, blocks: Iterable[Block]) -> Iterator[Block]:
        pending: collections.deque[Future[Block]] = collections.deque()
        for block in blocks:
            pending.append(pool.submit(_call, method, block))
            while len(pending) > processes + 1 or (pending and pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    try:
        yield stage
    except BrokenProcessPool:
        raise OSError(
            "A worker was killed, perhaps for want of memory. Run the command again to go on, with fewer processes."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(job: Job, parent: int) -> None:
    global _job
    _job = job
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()


def _end_with(parent: int) -> None:
    """A pool's workers would wait for ever for a parent that was killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _call(method: str, block: Block) -> Block:
    result: Block = getattr(_job, method)(block)
    return result
