"""Whether a job fits on this machine, and how long its step would take here."""

import dataclasses
import functools
import math
import warnings
from pathlib import Path
from typing import Any

import psutil
import torch

from lightning_wse.streaming import _machine
from lightning_wse.streaming._errors import MemoryXError
from lightning_wse.streaming._footprint import Footprint
from lightning_wse.streaming._placement import most_built_in_memory, prefers_host
from lightning_wse.streaming._sizes import MIB
from lightning_wse.wafer import _probe
from lightning_wse.wafer._workload import Workload

_CPU = torch.device("cpu")
# Python's and the dispatcher's part of each operation, and what the engine adds where it watches them.
_OPERATION_SECONDS, _WATCHING_SECONDS = 5e-6, 60e-6
# The disk tier's reused buffers and the heap's slack.
_SPARE = 256 * MIB
# glibc keeps about this many bytes for each byte of activations and gradients that a step allocates.
_FRAGMENTATION = 1.3


@dataclasses.dataclass(frozen=True)
class Setup:
    device: torch.device
    # Of the products.
    dtype: torch.dtype
    # `memoryx`, or None where the strategy does not stream.
    tier: str | None
    folder: Path | None
    budget: int
    # A budget that was given for a CPU.
    host_cap: int | None
    ranks: int


@functools.cache
def _imports() -> int:
    """A run loads what this process has. It is read once, before any probe adds to it."""
    return int(psutil.Process().memory_info().rss)


def tier_of(setup: Setup, state: Footprint) -> str | None:
    if setup.tier != "auto":
        return setup.tier
    return "host" if prefers_host(state.total, _machine.available_memory(), setup.host_cap) else "disk"


def estimate(setup: Setup, state: Footprint, workload: Workload | None, samples: int, size: int) -> dict[str, Any]:
    """For a step of ``samples`` on each rank, in passes of ``size``."""
    tier, memory, on_cpu = tier_of(setup, state), _machine.available_memory(), setup.device.type == "cpu"
    saved = working = 0
    if workload is not None:
        saved, working = (each * size // workload.samples for each in (workload.saved_bytes, workload.working_bytes))
    folder = setup.folder or _machine.default_folder()
    folder = next(each for each in (folder, *folder.parents) if each.is_dir())
    if tier == "disk":
        needed, available = state.total + setup.ranks * saved, _machine.available_disk(folder)
        own = min(setup.budget if on_cpu else 128 * MIB, state.total + saved) + min(_SPARE, state.total + saved)
        peak = setup.ranks * (_imports() + own + working * on_cpu)
    elif tier == "host" or on_cpu:
        transient = _FRAGMENTATION * (saved + working + state.gradients / setup.ranks) if on_cpu else saved
        needed, available = state.total + setup.ranks * (saved + working * on_cpu), memory
        peak = state.total + setup.ranks * (_imports() + round(transient))
    else:
        needed, available = state.total // setup.ranks + saved + working, torch.cuda.mem_get_info(setup.device)[0]
        peak = setup.ranks * _imports() + state.weights
    fits = needed <= available and peak - _imports() <= memory
    if setup.tier == "auto" and tier == "disk":
        built = min(state.weights, most_built_in_memory(memory, folder, setup.host_cap, setup.ranks))
        peak = max(peak, setup.ranks * (_imports() + built))
    seconds = None
    if workload is not None and not fits:  # It is a matter of scale then, which needs no long probe.
        seconds = workload.flops * samples / workload.samples / _probe.product_flops(setup.device, setup.dtype)
    elif workload is not None:
        passes = math.ceil(samples / size)
        seconds = _computing(setup, tier, state, workload, samples, passes)
        if tier == "disk":
            seconds = _on_disk(seconds, folder, setup.budget, state, passes * saved, passes, is_cached=needed <= memory)
    return {
        "device": setup.device.type,
        "tier": tier,
        "fits": fits,
        "needed_bytes": needed,
        "available_bytes": available,
        "micro_batch_size": workload and size,
        "peak_rss_bytes": peak,
        "step_seconds": seconds,
    }


def _computing(
    setup: Setup, tier: str | None, state: Footprint, workload: Workload, samples: int, passes: int
) -> float:
    device, attention = setup.device, workload.fused_attention_flops
    on_cpu = device.type == "cpu"
    length = min(2 ** round(math.log2(max(workload.length or 256, 64))), 1024)
    bandwidth = _probe.moved_bytes(device)
    seconds = (workload.flops - attention) / _probe.product_flops(device, setup.dtype, 1.0)
    seconds += attention and attention / _probe.attention_flops(device, setup.dtype, length)
    seconds = (seconds + workload.moved_bytes / bandwidth) * samples / workload.samples
    # Each pass reads the weights twice, and its gradients are written and then moved.
    seconds += passes * 2 * (state.weights + state.gradients / setup.ranks) / bandwidth
    streams = tier == "disk" or (tier is not None and not on_cpu)
    seconds += passes * workload.operations * (_OPERATION_SECONDS + _WATCHING_SECONDS * streams)
    if streams and not on_cpu:
        seconds = max(seconds, passes * 2 * state.weights / _probe.link_bytes(device))
    updated = state.total - state.weights + state.gradients / setup.ranks
    # Ranks on a CPU share its cores.
    return seconds * (setup.ranks if on_cpu else 1) + updated / _probe.updated_bytes(_CPU if tier else device)


def _on_disk(
    computing: float, folder: Path, budget: int, state: Footprint, saved: int, passes: int, is_cached: bool
) -> float:
    # What is only read is mapped again too, at about half the cost.
    paged = state.total + 1.5 * saved + passes * (state.weights + state.gradients)
    try:
        seconds = computing + paged / _probe.paged_bytes(folder, budget // 2)
        # The kernel's file cache hides the disk for as long as everything fits in it.
        traffic = state.total + saved + passes * state.weights
        return seconds if is_cached else max(seconds, 2 * traffic / _probe.disk_bytes(folder))
    except (OSError, MemoryXError) as error:
        warnings.warn(f"The step time leaves out the disk, since {folder} cannot be probed: {error}", stacklevel=2)
        return computing
