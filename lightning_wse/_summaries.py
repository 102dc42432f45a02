"""Lets code inside a model send values to the loggers, without knowing the trainer."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

Sink = Callable[[str, Tensor], None]

_sink: contextvars.ContextVar[Sink | None] = contextvars.ContextVar("summaries", default=None)


def summarize_scalar(name: str, value: Tensor | float) -> None:
    """Log one number under ``name``, if this is a step that logs."""
    scalar = torch.as_tensor(value)
    if scalar.numel() != 1:
        raise ValueError(f"summarize_scalar({name!r}) was given the shape {list(scalar.shape)}. Use summarize_tensor.")
    summarize_tensor(name, scalar.reshape(()))


def summarize_tensor(name: str, value: Tensor) -> None:
    """Log a tensor of any shape under ``name``, if this is a step that logs."""
    if (sink := _sink.get()) is not None:
        sink(name, torch.as_tensor(value).detach().clone())


def wanted() -> bool:
    """Whether anything is listening, so that a model can skip statistics that nobody reads."""
    return _sink.get() is not None


@contextlib.contextmanager
def collecting(sink: Sink | None) -> Iterator[None]:
    token = _sink.set(sink)
    try:
        yield
    finally:
        _sink.reset(token)
