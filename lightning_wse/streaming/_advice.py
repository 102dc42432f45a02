"""What a running engine offers to a model that can compute in parts, or compute its activations again."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn


class Advice(NamedTuple):
    """The defaults are for a run that does not stream."""

    # For a pass that would save so many bytes, and whose sequences may be too long for micro-batches to shrink it.
    recomputes: Callable[[int, bool], bool] = lambda nbytes, is_long: False
    # Whether a weight would break the budget of a device that computes on copies.
    is_too_large: Callable[[Tensor], bool] = lambda weight: False
    # Between parts. The allocator would otherwise keep about as much as recomputation has freed.
    tidy: Callable[[], None] = lambda: None
    # Runs a function that does a layer's work without calling it, so that a trace still names the layer.
    in_place_of: Callable[[nn.Module, Callable[[], Any]], Any] = lambda layer, work: work()


_NONE = Advice()
_advice = contextvars.ContextVar("advice", default=_NONE)


def advice() -> Advice:
    return _advice.get()


@contextlib.contextmanager
def advising(given: Advice) -> Iterator[None]:
    token = _advice.set(given)
    try:
        yield
    finally:
        _advice.reset(token)
