"""Keeps mapped files from staying resident while a checkpoint passes through them."""

import bisect
import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lightning_wse.streaming import _libc
from lightning_wse.streaming._sizes import MIB
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import Span, is_plain, tensors_in

_SLACK = 16 * MIB
_SECONDS = 0.001


@contextlib.contextmanager
def sweeping(release: Callable[[], None], wanted: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Call ``release`` from a thread whenever more of mapped files has become resident, for as long as ``wanted``.

    The pager's own sweep cannot enclose tensor operations, and callbacks and a user's ``CheckpointIO`` run some.
    """
    done = threading.Event()

    def sweep(floor: int) -> None:
        while not done.wait(_SECONDS) and wanted():
            mapped = _libc.resident_memory()[1]
            floor = min(floor, mapped)
            if mapped > floor + _SLACK:
                release()
                # What could not be released must not keep this thread busy, nor may the floor run away.
                floor = min(_libc.resident_memory()[1], floor + _SLACK // 2)

    thread = threading.Thread(target=sweep, args=(_libc.resident_memory()[1],), name="wse-checkpoint", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        release()


@contextlib.contextmanager
def sweeping_behind(state: Any, store: Store) -> Iterator[None]:
    """Around code that reads the tensors of ``state``, whether they lie in the store or in another shared mapping."""
    tensors = [tensor for tensor in tensors_in(state) if tensor.is_cpu and is_plain(tensor) and not store.holds(tensor)]
    # Held to the end, so that their addresses cannot pass to other memory.
    storages = [tensor.untyped_storage() for tensor in tensors]
    spans = _shared_mappings(sorted(storage.data_ptr() for storage in storages))

    def release() -> None:
        store.release()
        for start, end in spans:
            _libc.advise(start, end - start, _libc.Advice.DONTNEED)

    with sweeping(release):
        yield


def _shared_mappings(addresses: list[int]) -> list[Span]:
    """Those that hold any of the sorted ``addresses``. Their files keep the data when their pages are dropped."""
    spans = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, mode, *_ = line.split()
        start, end = (int(address, 16) for address in span.split(b"-"))
        shared_file = mode.endswith(b"s") and b" /dev/" not in line
        if shared_file and bisect.bisect_left(addresses, start) < bisect.bisect_left(addresses, end):
            spans.append((start, end))
    return spans
