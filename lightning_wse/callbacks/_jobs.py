"""A model and its callbacks, as the job that Cerebras systems would be given."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from lightning_wse.callbacks._flags import MICRO_BATCH_SIZE, flag
from lightning_wse.callbacks._weight_compression import WeightCompression
from lightning_wse.models._shape import has_experts
from lightning_wse.wafer._projection import Job
from lightning_wse.wafer._systems import SYSTEMS
from lightning_wse.wafer._workload import Workload


def job_of(
    model: nn.Module,
    workload: Workload,
    callbacks: Sequence[Any],
    command: str,
    *,
    system: str,
    systems: int,
    batch_size: int,
    densities: Mapping[str, float],
) -> Job:
    setting = flag(callbacks, MICRO_BATCH_SIZE, command)
    compressed = {key for each in callbacks if isinstance(each, WeightCompression) for key in each._formats(model)}
    return Job(
        workload,
        SYSTEMS[system],
        systems,
        batch_size,
        micro_batch_size=batch_size if setting is None else setting if isinstance(setting, int) else None,
        densities=densities,
        compressed=frozenset(name for name, weight in model.named_parameters() if weight in compressed),
        has_experts=has_experts(model),
    )
