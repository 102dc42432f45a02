"""Lets code inside a model send values to the loggers, without knowing the trainer."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

Sink = Callable[[str, Tensor], None]

_sink: contextvars.ContextVar[Sink | None] = contextvars.ContextVar("summaries", default=None)
_mean_sink: contextvars.ContextVar[Sink | None] = contextvars.ContextVar("means", default=None)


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


def summarize_mean(name: str, values: Tensor) -> None:
    """Log the mean of a number for each sample. A Model Zoo Trainer takes it over all parts of a step, on all ranks."""
    if (sink := _mean_sink.get() or _sink.get()) is not None:
        sink(name, values.detach().float().mean())


def wanted() -> bool:
    """Whether anything is listening, so that a model can skip statistics that nobody reads."""
    return _sink.get() is not None


@contextlib.contextmanager
def collecting(sink: Sink | None, mean_sink: Sink | None = None) -> Iterator[None]:
    token, mean_token = _sink.set(sink), _mean_sink.set(mean_sink)
    try:
        yield
    finally:
        _sink.reset(token)
        _mean_sink.reset(mean_token)
