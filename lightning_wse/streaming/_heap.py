"""Keeps the allocator from hoarding what streaming has freed."""

from lightning_wse.streaming import _libc
from lightning_wse.streaming._sizes import MIB

_SLACK = 64 * MIB


class Heap:
    """glibc seldom reuses the aligned blocks of freed tensors, so a heap with little live data grows to gigabytes.

    Trimming makes the next allocations fault, so it waits until the heap has grown by a fixed slack.
    """

    def __init__(self) -> None:
        self._floor = _libc.resident_memory()[0]

    def check(self) -> None:
        size = _libc.resident_memory()[0]
        self._floor = min(self._floor, size)
        if size > self._floor + _SLACK:
            self.trim()

    def trim(self) -> None:
        _libc.trim_heap()
        self._floor = _libc.resident_memory()[0]
