"""Times the few kinds of work that a step is made of, on this machine."""

import contextlib
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_wse.streaming import _torch
from lightning_wse.streaming._meter import Meter
from lightning_wse.streaming._pager import Pager, suits_huge_pages
from lightning_wse.streaming._sizes import MIB
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import Layout

_BRIEFLY = 0.25


def _seconds(work: Callable[[], object], device: torch.device, patience: float = _BRIEFLY) -> float:
    """The median, without the first call."""
    times: list[float] = []
    with _torch.without_modes(), torch.inference_mode(False), torch.enable_grad():
        while len(times) < 3 or sum(times) < patience:
            start = time.perf_counter()
            work()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _filled(*shape: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Not at random, since a run's generator must stay where it is."""
    with _torch.without_modes(), torch.inference_mode(False):
        return torch.full(shape, 0.01, device=device, dtype=dtype)


@functools.cache
def product_flops(device: torch.device, dtype: torch.dtype = torch.float32, patience: float = _BRIEFLY) -> float:
    size = 1024 if device.type == "cpu" else 4096
    left, right, out = (_filled(size, size, device=device, dtype=dtype) for _ in range(3))
    return 2 * size**3 / _seconds(lambda: torch.mm(left, right.T, out=out), device, patience)


@functools.cache
def attention_flops(device: torch.device, dtype: torch.dtype, length: int) -> float:
    """Causal, and counted as if it were not."""
    heads = max(2**21 // length**2, 2) * (1 if device.type == "cpu" else 32)
    query = _filled(1, heads, length, 64, device=device, dtype=dtype).requires_grad_()

    def work() -> object:
        return torch.autograd.grad(F.scaled_dot_product_attention(query, query, query, is_causal=True), query, query)

    return 12 * query.numel() * length / _seconds(work, device)


@functools.cache
def moved_bytes(device: torch.device) -> float:
    """Over more memory than a cache holds."""
    rows = _filled(24, MIB * (1 if device.type == "cpu" else 4), device=device)
    work = lambda: [torch.mul(*rows[at : at + 2], out=rows[at + 2]) for at in range(0, 24, 3)]  # noqa: E731
    return rows.nbytes / _seconds(work, device)


@functools.cache
def updated_bytes(device: torch.device) -> float:
    """Of weights, gradients and state, by clipping and AdamW."""
    weights = [_filled(2 * MIB, device=device).requires_grad_() for _ in range(4)]
    for each in weights:
        each.grad = _filled(2 * MIB, device=device)
    optimizer = torch.optim.AdamW(weights)
    seconds = _seconds(lambda: (torch.nn.utils.clip_grad_norm_(weights, 1e3), optimizer.step()), device)
    return 4 * sum(each.nbytes for each in weights) / seconds


@functools.cache
def link_bytes(device: torch.device) -> float:
    source = torch.zeros(16 * MIB, pin_memory=True)
    return source.nbytes / _seconds(lambda: source.to(device), device)


@functools.cache
def paged_bytes(folder: Path, window: int) -> float:
    """Written to the disk tier by its own pager, and so to the kernel's file cache."""
    store = Store(folder, suits_huge_pages(window))
    store.move_to_disk()
    source = _filled(MIB, device=torch.device("cpu"))
    homes = [store.empty(Layout.of(source)) for _ in range(32)]
    with contextlib.closing(Pager(store, min(window, 32 * MIB), Meter())) as pager:

        def work() -> None:
            for home in homes:
                pager.copy(home, source)

        seconds = _seconds(work, source.device)
    return len(homes) * source.nbytes / seconds


@functools.cache
def disk_bytes(folder: Path) -> float:
    """Written through to the disk."""
    block, written, start = os.urandom(16 * MIB), 0, time.perf_counter()
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        while written < 256 * MIB and time.perf_counter() - start < 1:
            written += file.write(block)
            os.fsync(file.fileno())
    return written / (time.perf_counter() - start)
