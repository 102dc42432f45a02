"""A model and its callbacks, as the job that Cerebras systems would be given."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from lightning_wse.callbacks._flags import MICRO_BATCH_SIZE, flag
from lightning_wse.callbacks._sparsity import SparsityCallback
from lightning_wse.callbacks._weight_compression import WeightCompression
from lightning_wse.models._shape import has_experts
from lightning_wse.wafer._projection import Job
from lightning_wse.wafer._systems import SYSTEMS
from lightning_wse.wafer._workload import Workload


def densities_of(model: nn.Module, callbacks: Sequence[Any], steps: int | None) -> dict[str, tuple[float, float]]:
    """Of each sparse weight, the mean and the greatest over a run."""
    sparse = (each for each in callbacks if isinstance(each, SparsityCallback))
    return {name: pair for each in sparse for name, pair in each._densities(model, steps).items()}


def job_of(
    model: nn.Module,
    workload: Workload,
    callbacks: Sequence[Any],
    command: str,
    *,
    system: str,
    systems: int,
    batch_size: int,
    steps: int | None = None,
) -> Job:
    setting = flag(callbacks, MICRO_BATCH_SIZE, command)
    compressed = {key for each in callbacks if isinstance(each, WeightCompression) for key in each._formats(model)}
    return Job(
        workload,
        SYSTEMS[system],
        systems,
        batch_size,
        micro_batch_size=batch_size if setting is None else setting if isinstance(setting, int) else None,
        densities={name: mean for name, (mean, _) in densities_of(model, callbacks, steps).items()},
        compressed=frozenset(name for name, weight in model.named_parameters() if weight in compressed),
        has_experts=has_experts(model),
    )
