"""How long a step would take on Cerebras systems: an analytical model, and never a measurement."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning_wse.wafer._formats import COMPRESSED_BYTES
from lightning_wse.wafer._systems import System
from lightning_wse.wafer._workload import Layer, Workload

MOST_SYSTEMS = 2048
# For each parameter and pass: a 16-bit weight in, with a 16-bit index if it is sparse, and a float32 gradient out.
_WEIGHT_BYTES, _INDEX_BYTES, _GRADIENT_BYTES = 2, 2, 4
# The vendor's recommended micro-batches each make a layer's input about this many elements.
_MICRO_BATCH_ELEMENTS = 2**30
# For each doubling of the systems. Sixteen are said to run at about 95% of one's rate each.
_TREE_COST = 0.0125


class Constants(NamedTuple):
    """Of a CS-2."""

    flops_per_second: float
    logits_per_second: float
    layer_seconds: float


# From benchmarks/wafer_fit.py.
FITTED = Constants(1.887e15, 1.595e11, 5.757e-3)


@dataclasses.dataclass(frozen=True)
class Job:
    workload: Workload
    system: System
    systems: int
    # Samples in an optimizer step, over all systems.
    batch_size: int
    micro_batch_size: int | None = None
    # The share of each sparse weight that is not zero.
    densities: Mapping[str, float] = dataclasses.field(default_factory=dict)
    compressed: frozenset[str] = frozenset()
    has_experts: bool = False

    @property
    def samples_per_system(self) -> int:
        return math.ceil(self.batch_size / self.systems)

    @property
    def passes(self) -> int:
        """The weights are taken to stream once for each micro-batch."""
        fitting = _MICRO_BATCH_ELEMENTS * self.workload.samples // max(self.workload.widest_input, 1)
        return math.ceil(self.samples_per_system / (self.micro_batch_size or max(fitting, 1)))


class LayerTime(NamedTuple):
    """One layer's part of a step, on one system."""

    name: str
    flops: float
    bytes_in: float
    bytes_out: float
    compute: float
    link: float
    overhead: float
    forward_share: float

    @property
    def seconds(self) -> float:
        """The link works while the wafer computes. The overhead is a floor, which the measurements near gradually."""
        return math.hypot(max(self.compute, self.link), self.overhead)

    @property
    def limit(self) -> str:
        return max(("compute", "link", "overhead"), key=lambda name: getattr(self, name))


def layer_times(job: Job, constants: Constants = FITTED) -> list[LayerTime]:
    if job.batch_size < job.systems:
        raise ValueError(
            f"a batch of {job.batch_size} samples cannot be split among {job.systems} systems. Raise batch_size, or "
            f"use --num_csx {job.batch_size} or fewer."
        )
    trains = any(each.backward_flops for each in job.workload.layers)
    times = (_layer_time(job, each, constants, trains) for each in job.workload.layers)
    return [each for each in times if each.seconds]


def _layer_time(job: Job, layer: Layer, constants: Constants, trains: bool) -> LayerTime:
    scale, passes = job.samples_per_system / job.workload.samples, job.passes
    forward, backward = (scale * each for each in layer.flops(job.densities))
    bytes_in = bytes_out = 0.0
    for name, size in layer.weights.items():
        density, width = job.densities.get(name, 1.0), COMPRESSED_BYTES if name in job.compressed else _WEIGHT_BYTES
        bytes_in += passes * (1 + trains) * size * min(width, density * (width + _INDEX_BYTES))
        bytes_out += passes * size * density * _GRADIENT_BYTES * (trains and name in job.workload.trainable)
    # The constants are those of training, of which a forward pass is a third.
    part = 1 if trains else 1 / 3
    loss = part * scale * layer.logits / constants.logits_per_second
    slowdown = 1 + _TREE_COST * math.log2(job.systems)
    return LayerTime(
        layer.name,
        forward + backward,
        bytes_in,
        bytes_out,
        compute=slowdown * ((forward + backward) / constants.flops_per_second + loss) / job.system.speed,
        link=slowdown * max(bytes_in, bytes_out) / job.system.link_bytes_per_second,
        overhead=slowdown * part * passes * constants.layer_seconds * bool(forward),
        forward_share=forward / (forward + backward) if forward else 1 / (1 + trains),
    )


def samples_per_second(job: Job, constants: Constants = FITTED) -> float:
    return job.batch_size / sum(each.seconds for each in layer_times(job, constants))


def project(job: Job, steps: int | None = None) -> dict[str, Any]:
    workload, times = job.workload, layer_times(job)
    if not times:
        raise ValueError("the step multiplies nothing and reads no weight.")
    seconds, flops = sum(each.seconds for each in times), sum(each.flops for each in times)
    rate, micro_batch = job.batch_size / seconds, math.ceil(job.samples_per_system / job.passes)
    limits = {
        name: sum(each.seconds for each in times if each.limit == name) for name in ("compute", "link", "overhead")
    }
    limit = max(limits, key=limits.__getitem__)
    unbacked = _unbacked(job, limit)
    low, high = (0.5, 1.5) if unbacked else (1 - job.system.error, 1 + job.system.error)
    return {
        "system": job.system.name,
        "num_csx": job.systems,
        "batch_size": job.batch_size,
        "micro_batch_size": micro_batch,
        "sequence_length": workload.length,
        "flops_per_step": flops * job.batch_size / job.samples_per_system,
        "streamed_in_bytes": round(sum(each.bytes_in for each in times)),
        "streamed_out_bytes": round(sum(each.bytes_out for each in times)),
        "activation_bytes": 2 * workload.saved_elements * micro_batch // workload.samples,
        "step_seconds": seconds,
        "samples_per_second": rate,
        "samples_per_second_range": [rate * low, rate * high],
        "tokens_per_second": workload.length and rate * workload.length,
        "flops_utilization": flops / seconds / job.system.dense_flops_per_second,
        "steps": steps,
        "seconds_to_finish": steps and steps * seconds,
        "limited_by": limit,
        "unbacked": unbacked,
    }


def _unbacked(job: Job, limit: str) -> list[str]:
    """What the job has that the points behind the constants lack."""
    workload = job.workload
    size = sum(sum(each.weights.values()) for each in workload.layers)
    trains = any(each.backward_flops for each in workload.layers)
    reasons = {
        "models other than language models": not (workload.length and any(each.logits for each in workload.layers)),
        "lengths other than 2,048 tokens": workload.length not in (None, 2048),
        "models outside 0.1 to 21 billion parameters": not 1e8 <= size <= 2.1e10,
        "more than two systems": job.systems > 2,
        "evaluation": not trains,
        "frozen weights": trains and len(workload.trainable) < sum(len(each.weights) for each in workload.layers),
        "mixtures of experts": job.has_experts,
        "sliding windows": any(each.window_share < 1 for each in workload.layers),
        "sparsity, whose gain here is an upper bound": any(each < 1 for each in job.densities.values()),
        "compressed weights": bool(job.compressed),
        f"steps that the {limit} limits": limit != "compute",
    }
    return [reason for reason, applies in reasons.items() if applies]


def scaling(job: Job) -> list[dict[str, Any]]:
    """Samples a second with the batch as it is, and with each system keeping its share."""
    points = []
    for systems in (2**power for power in range(MOST_SYSTEMS.bit_length())):
        same = dataclasses.replace(job, systems=systems)
        grown = dataclasses.replace(same, batch_size=job.samples_per_system * systems)
        fixed = samples_per_second(same) if systems <= job.batch_size else None
        points.append({"num_csx": systems, "fixed_batch": fixed, "growing_batch": samples_per_second(grown)})
    return points
