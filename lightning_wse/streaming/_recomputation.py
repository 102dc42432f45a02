"""What the engine offers to a model that can compute its activations again."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Adviser(NamedTuple):
    prefers: Callable[[int, bool], bool]
    tidy: Callable[[], None]


_adviser: contextvars.ContextVar[Adviser | None] = contextvars.ContextVar("recomputation", default=None)


def is_advised(nbytes: int, is_long: bool) -> bool:
    """For a pass that would save ``nbytes``. Micro-batches cannot shrink one whose sequences are long."""
    adviser = _adviser.get()
    return adviser is not None and adviser.prefers(nbytes, is_long)


def tidy() -> None:
    """Call it between parts. The allocator would otherwise keep about as much as recomputation has freed."""
    if (adviser := _adviser.get()) is not None:
        adviser.tidy()


@contextlib.contextmanager
def advising(adviser: Adviser) -> Iterator[None]:
    token = _adviser.set(adviser)
    try:
        yield
    finally:
        _adviser.reset(token)
