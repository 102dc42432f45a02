"""Histograms of tensors that may be too large to copy, for the loggers that can show one."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import loggers
from torch import Tensor

from lightning_wse.loggers import WandbLogger

_BINS = 64
_CHUNK = 2**20


class Histogram(NamedTuple):
    low: float
    high: float
    total: float
    squares: float
    counts: list[float]
    edges: list[float]


def histogram_of(tensors: Sequence[Tensor]) -> Histogram | None:
    """Of their finite values, if they have any."""
    ranges = [each.aminmax() for each in _chunks(tensors)]
    if not ranges:
        return None
    low, high = min(float(each.min) for each in ranges), max(float(each.max) for each in ranges)
    margin = 0.5 * max(abs(low), 1) * (low == high)
    edges = torch.linspace(low - margin, high + margin, _BINS + 1, dtype=torch.float64).tolist()
    counts, total, squares = torch.zeros(_BINS, dtype=torch.float64), 0.0, 0.0
    for chunk in _chunks(tensors):
        counts += chunk.histc(_BINS, edges[0], edges[-1]).cpu()
        total, squares = total + float(chunk.sum()), squares + float(chunk.dot(chunk))
    return Histogram(low, high, total, squares, counts.tolist(), edges)


def _chunks(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        values = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
        for chunk in values.reshape(-1).split(_CHUNK):
            if len(finite := chunk[chunk.isfinite()]):
                yield finite.double()


def shows_histograms(logger: Any) -> bool:
    return isinstance(logger, (loggers.TensorBoardLogger, loggers.WandbLogger, WandbLogger))


def log_histogram(logger: Any, tag: str, found: Histogram, step: int) -> None:
    if isinstance(logger, loggers.TensorBoardLogger):
        sums = sum(found.counts), found.total, found.squares
        logger.experiment.add_histogram_raw(tag, found.low, found.high, *sums, found.edges[1:], found.counts, step)
    else:
        import wandb

        logger.log_metrics({tag: wandb.Histogram(np_histogram=(found.counts, found.edges))}, step)
