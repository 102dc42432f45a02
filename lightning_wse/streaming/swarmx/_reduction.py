"""Averages gradients over the ranks while backward runs."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_wse.streaming import _torch
from lightning_wse.streaming._worker import Worker
from lightning_wse.streaming.swarmx._averaging import Averager, Bucket, buckets_of
from lightning_wse.streaming.swarmx._groups import Group


class Reduction:
    """Every rank sends every bucket, in one agreed order, so it does not matter which parameters each has used.

    A bucket's content follows from the model alone. The order of a sum depends on an element's place in its bucket,
    and has to be the same in a resumed run.
    """

    def __init__(self, everyone: Group, averager: Averager, in_flight: set[int]) -> None:
        self._everyone = everyone
        self._averager = averager
        self._in_flight = in_flight  # The ids of the parameters whose gradients the worker may be writing.
        self._worker = Worker("reduce")
        self._orders: dict[tuple[int, ...], list[int]] = {}
        self._used: set[int] = set()  # Since the last averaging.

    @contextlib.contextmanager
    def deferred(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        """Around a backward pass whose gradients stay on this rank for now."""
        yield
        self._used |= {id(parameter) for parameter in parameters if parameter.grad is not None}

    @contextlib.contextmanager
    def averaged(self, parameters: Sequence[Tensor], irregular: set[int]) -> Iterator[None]:
        """Around a backward pass. The ``irregular`` gradients cannot go in a bucket, and are sent after it."""
        with _torch.unobserved():
            trains = self._largest([parameter.requires_grad for parameter in parameters])
            trained = [parameter for parameter, flag in zip(parameters, trains, strict=True) if flag]
            buckets = buckets_of([parameter for parameter in reversed(trained) if id(parameter) not in irregular])
        plan = (len(buckets), *trains)
        sender = _Pass(buckets, self._orders.get(plan, range(len(buckets))), self)
        try:
            with sender.hooked(trained):
                yield
            with _torch.unobserved():
                self._orders[plan] = sender.finish()
                for parameter in trained:
                    if id(parameter) in irregular:
                        self._averager.average_alone(parameter, id(parameter) in self._used, self._everyone)
        except BaseException:
            self._worker.abandon()  # It may be waiting for ranks that will never come.
            raise
        finally:
            self._in_flight.clear()
            self._used.clear()

    def _largest(self, values: Sequence[int]) -> list[int]:
        tensor = torch.tensor([*values, 0], dtype=torch.int32, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._everyone.handle)
        return tensor.tolist()[:-1]

    def _send(self, bucket: Bucket) -> None:
        self._in_flight.update(map(id, bucket))
        self._worker.submit(self._averager.average, bucket, [id(each) in self._used for each in bucket])

    def close(self) -> None:
        self._worker.close()


class _Pass:
    def __init__(self, buckets: list[Bucket], order: Sequence[int], reduction: Reduction) -> None:
        self._buckets = buckets
        self._reduction = reduction
        self._unsent = list(order)
        self._bucket_of = {id(each): index for index, bucket in enumerate(buckets) for each in bucket}
        self._awaited = [{id(each) for each in bucket if each.requires_grad} for bucket in buckets]
        self._completed: dict[int, int] = {}  # When each bucket became ready.
        self._late = [False] * len(buckets)
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def hooked(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        # A node's hooks run after the user's hooks on the tensor, as DDP's do.
        with contextlib.ExitStack() as hooks:
            with _torch.unobserved():
                nodes = [(each, _torch.accumulator(each)) for each in parameters if each.requires_grad]
            for parameter, node in nodes:
                hooks.enter_context(node.register_prehook(functools.partial(self._arriving, parameter)))
                hooks.enter_context(node.register_hook(functools.partial(self._arrived, parameter)))
            yield

    def _arriving(self, parameter: Tensor, _: Any) -> None:
        # Under reentrant checkpointing a gradient can grow after it was sent. Averaging it once more puts that right.
        if id(parameter) in self._reduction._in_flight:
            self._late[self._bucket_of[id(parameter)]] = True
            self._reduction._worker.drain()

    def _arrived(self, parameter: Tensor, *_: Any) -> None:
        with self._lock, _torch.unobserved():
            self._reduction._used.add(id(parameter))
            index = self._bucket_of.get(id(parameter))
            if index is None:
                return
            self._awaited[index].discard(id(parameter))
            if not self._awaited[index]:
                self._completed.setdefault(index, len(self._completed))
            while self._unsent and not self._awaited[self._unsent[0]]:
                self._reduction._send(self._buckets[self._unsent.pop(0)])

    def finish(self) -> list[int]:
        """Send the rest, and return the order for the next pass: that in which every rank had its buckets ready."""
        reduction, count = self._reduction, len(self._buckets)
        for index in self._unsent:
            reduction._send(self._buckets[index])
        agreed = reduction._largest([self._completed.get(index, count) for index in range(count)] + self._late)
        for bucket, is_late in zip(self._buckets, agreed[count:], strict=True):
            if is_late:
                reduction._send(bucket)
        reduction._worker.drain()
        return sorted(range(count), key=agreed.__getitem__)
