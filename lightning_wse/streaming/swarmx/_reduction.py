"""Averages gradients over the ranks while backward runs."""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_wse.streaming import _torch
from lightning_wse.streaming._parameters import Parameters
from lightning_wse.streaming._worker import Worker
from lightning_wse.streaming.swarmx._averaging import Averager, Bucket, buckets_of
from lightning_wse.streaming.swarmx._groups import Group


@dataclasses.dataclass
class _Job:
    """One bucket in one backward pass."""

    bucket: Bucket
    awaited: set[int]
    is_late: bool = False


class Reduction:
    """Every rank sends every bucket, in one agreed order, so it does not matter which parameters each has used.

    A bucket's content follows from the model alone. The order of a sum depends on an element's place in its bucket,
    and has to be the same in a resumed run.
    """

    def __init__(self, everyone: Group, averager: Averager, parameters: Parameters) -> None:
        self._everyone = everyone
        self._averager = averager
        self._in_flight, self._reached = parameters.in_flight, parameters.reached
        self._worker = Worker("reduce")
        self._lock = threading.Lock()
        self._orders: dict[tuple[int, ...], list[int]] = {}
        self._averaged: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._unsent: list[_Job] = []
        self._completed: dict[int, int] = {}  # For the id of each job that is ready, how many were before it.

    def unaveraged(self, parameters: Iterable[Tensor]) -> set[int]:
        """The ids of those whose gradients may be this rank's alone, as after a bare ``loss.backward()``."""
        return {
            id(each)
            for each in parameters
            if each.grad is not None and (id(each) in self._reached or each.grad is not self._averaged.get(id(each)))
        }

    @contextlib.contextmanager
    def averaging(self, parameters: Sequence[Tensor], irregular: set[int]) -> Iterator[None]:
        """Around a backward pass. The ``irregular`` gradients cannot go in a bucket, and are sent after it."""
        with _torch.unobserved():
            trains = self._largest([parameter.requires_grad for parameter in parameters])
            trained = [parameter for parameter, flag in zip(parameters, trains, strict=True) if flag]
            buckets = buckets_of([parameter for parameter in reversed(trained) if id(parameter) not in irregular])
            jobs = [_Job(bucket, {id(each) for each in bucket if each.requires_grad}) for bucket in buckets]
        plan = (len(jobs), *trains)
        self._unsent, self._completed = [jobs[index] for index in self._orders.get(plan, range(len(jobs)))], {}
        try:
            with self._hooked(jobs):
                yield
            with _torch.unobserved():
                self._orders[plan] = self._finish(jobs)
                for parameter in trained:
                    if id(parameter) in irregular:
                        self._averager.average_alone(parameter, self._everyone)
                    if parameter.grad is not None:
                        self._averaged[id(parameter)] = parameter.grad
                self._reached.difference_update(map(id, trained))
        except BaseException:
            self._worker.abandon()  # It may be waiting for ranks that will never come.
            raise
        finally:
            self._in_flight.clear()

    def _largest(self, values: Sequence[int]) -> list[int]:
        tensor = torch.tensor([*values, 0], dtype=torch.int32, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._everyone.handle)
        return tensor.tolist()[:-1]

    @contextlib.contextmanager
    def _hooked(self, jobs: list[_Job]) -> Iterator[None]:
        with _torch.unobserved():
            nodes = [
                (job, id(each), _torch.accumulator(each)) for job in jobs for each in job.bucket if each.requires_grad
            ]
        with contextlib.ExitStack() as hooks:
            # A node's hooks run after the user's hooks on the tensor, as DDP's do.
            for job, key, node in nodes:
                hooks.enter_context(node.register_prehook(functools.partial(self._arriving, job, key)))
                hooks.enter_context(node.register_hook(functools.partial(self._arrived, job, key)))
            yield

    def _arriving(self, job: _Job, key: int, _: Any) -> None:
        # Under reentrant checkpointing a gradient can grow after it was sent. Averaging it once more puts that right.
        if key in self._in_flight:
            job.is_late = True
            self._worker.drain()

    def _arrived(self, job: _Job, key: int, *_: Any) -> None:
        with self._lock:
            self._reached.add(key)
            job.awaited.discard(key)
            if not job.awaited:
                self._completed.setdefault(id(job), len(self._completed))
            while self._unsent and not self._unsent[0].awaited:
                self._send(self._unsent.pop(0))

    def _send(self, job: _Job) -> None:
        self._in_flight.update(map(id, job.bucket))
        # Not only those that this pass has reached: a resumed run may start with unfinished sums.
        with _torch.unobserved():
            used = self.unaveraged(job.bucket)
        self._worker.submit(self._averager.average, job.bucket, [id(each) in used for each in job.bucket])

    def _finish(self, jobs: list[_Job]) -> list[int]:
        """Send the rest, and return the order for the next pass: that in which every rank had its buckets ready."""
        while self._unsent:
            self._send(self._unsent.pop(0))
        times = [self._completed.get(id(job), len(jobs)) for job in jobs]
        agreed = self._largest(times + [job.is_late for job in jobs])
        for job, is_late in zip(jobs, agreed[len(jobs) :], strict=True):
            if is_late:
                self._send(job)
        self._worker.drain()
        return sorted(range(len(jobs)), key=agreed.__getitem__)

    def close(self) -> None:
        self._worker.close()
