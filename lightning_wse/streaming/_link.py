"""Moves bytes between MemoryX and a device with memory of its own."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from lightning_wse.streaming import _torch
from lightning_wse.streaming._meter import Meter
from lightning_wse.streaming._pager import Pager
from lightning_wse.streaming._sizes import KIB, MIB, round_up
from lightning_wse.streaming._trace import Work
from lightning_wse.streaming._worker import Worker

_POLL_SECONDS = 2e-4


class _Lane:
    """One direction: a thread, a side stream, and two staging buffers that it fills and empties in turn.

    ``torch.cpu`` has streams and events that do nothing, so a CPU runs this same code.
    """

    def __init__(self, name: str, device: torch.device, buffer_bytes: int) -> None:
        self.worker = Worker(name)
        self._device = device
        self._backend: Any = torch.get_device_module(device)
        self._buffer_bytes = buffer_bytes
        self._stream: Any = None
        self.buffers: list[Tensor] = []

    def submit(self, transfer: Callable[[Tensor, Tensor], None], host: Tensor, device: Tensor) -> Future[None]:
        # Note [Transfer order]: device memory is allocated and freed on the compute stream alone. A transfer waits
        # for the compute queued before it, and its future completes only once the device has finished copying.
        queued = self._backend.Event()
        queued.record(self._backend.current_stream(self._device))
        return self.worker.submit(self._run, transfer, [host, device], queued)

    def _run(self, transfer: Callable[[Tensor, Tensor], None], tensors: list[Tensor], queued: Any) -> None:
        try:
            if self._stream is None:
                self._open()
            queued.wait(self._stream)
            # The caller may have made these tensors in inference mode, which is per thread.
            with self._backend.stream(self._stream), torch.inference_mode():
                transfer(*tensors)
        finally:
            tensors.clear()  # Whoever waits for the future counts on this memory being free.

    def _open(self) -> None:
        is_cuda = self._device.type == "cuda"
        if is_cuda:
            torch.cuda.set_device(self._device)
        self.buffers = [torch.empty(self._buffer_bytes, dtype=torch.uint8, pin_memory=is_cuda) for _ in range(2)]
        self._stream = self._backend.Stream()

    def pieces(self, host: Tensor, device: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Matching pieces of two flat tensors, each with the staging buffer that it passes through."""
        length = self._buffer_bytes // host.itemsize
        pairs = enumerate(zip(host.split(length), device.split(length), strict=True))
        return [(here, self.buffers[index % 2].view(host.dtype)[: len(here)], there) for index, (here, there) in pairs]

    def mark(self) -> Any:
        event = self._backend.Event()
        event.record(self._stream)
        return event

    def close(self) -> None:
        try:
            self.worker.close()
        finally:
            self._stream, self.buffers = None, []


class Link:
    """Takes flat tensors that need no gradient."""

    def __init__(self, device: torch.device, pager: Pager, meter: Meter, outgoing_budget: int) -> None:
        self.device = device
        self._pager = pager
        self._meter = meter
        buffer_bytes = round_up(min(max(outgoing_budget, 4 * KIB), 16 * MIB), 64)
        self._up = _Lane("upload", device, buffer_bytes)
        self._down = _Lane("download", device, buffer_bytes)
        self._outgoing_budget = outgoing_budget
        self._outgoing: deque[tuple[Future[None], int]] = deque()
        self._lock = threading.RLock()

    def upload(self, host: Tensor, device: Tensor) -> Future[None]:
        self._meter.count(streamed_in=host.nbytes)
        return self._up.submit(self._upload, host, device)

    def _upload(self, host: Tensor, device: Tensor) -> None:
        copies: deque[Any] = deque()
        for source, staging, target in self._up.pieces(host, device):
            if len(copies) == 2:
                copies.popleft().synchronize()
            with self._pager.holding([source], learn=False):
                staging.copy_(source)
            target.copy_(staging, non_blocking=True)
            copies.append(self._up.mark())
        copies[-1].synchronize()

    def download(self, device: Tensor, host: Tensor, add: bool = False) -> Future[None]:
        """Start copying or adding to ``host``. Waits only while more than the budget is still on its way."""
        with self._lock:
            self._retire(self._outgoing_budget - device.nbytes)
            job = self._down.submit(lambda here, there: self._download(here, there, add), host, device)
            self._meter.count(streamed_out=device.nbytes)
            if device.nbytes > self._outgoing_budget:
                self.wait(job, "write-back")
            else:
                self._meter.count(resident=device.nbytes)
                self._outgoing.append((job, device.nbytes))
            return job

    def _download(self, host: Tensor, device: Tensor, add: bool) -> None:
        def land(target: Tensor, staging: Tensor, copied: Any) -> None:
            copied.synchronize()
            with self._pager.holding([], [target]):
                target.add_(staging) if add else target.copy_(staging)

        previous = None
        for target, staging, source in self._down.pieces(host, device):
            staging.copy_(source, non_blocking=True)
            current = target, staging, self._down.mark()
            if previous is not None:
                land(*previous)
            previous = current
        land(*current)

    def _retire(self, allowed: int) -> None:
        waiting = sum(nbytes for _, nbytes in self._outgoing)
        while self._outgoing and (waiting > allowed or self._outgoing[0][0].done()):
            job, nbytes = self._outgoing.popleft()
            waiting -= nbytes
            self._meter.count(resident=-nbytes)
            self.wait(job, "write-back")

    def wait(self, job: Future[None], work: Work = "read") -> None:
        # The host runs ahead of a GPU, whose own work is no stall.
        while self.device.type == "cuda" and not (job.done() or torch.cuda.current_stream(self.device).query()):
            futures.wait([job], _POLL_SECONDS)
        with self._meter.stalled(work):
            job.result()

    def settle(self) -> None:
        """Wait until everything sent to MemoryX is there."""
        with self._lock:
            self._retire(-1)

    def close(self) -> None:
        with contextlib.ExitStack() as stack, _torch.unobserved():
            stack.callback(self._up.close)
            stack.callback(self._down.close)
            self.settle()
