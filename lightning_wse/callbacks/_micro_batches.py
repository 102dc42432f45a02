"""Chooses the size of the micro-batches of training, or of validation."""

import contextlib
import functools
import logging
import math
import operator
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import psutil
import torch
from lightning.pytorch.utilities import rank_zero_warn

from lightning_wse.callbacks._flags import MICRO_BATCH_SIZE, UNSET, flag
from lightning_wse.callbacks._norms import streaming_engine
from lightning_wse.callbacks._view import TrainerView
from lightning_wse.callbacks._workloads import Uncountable, is_ours, shapes_of, workload_of
from lightning_wse.loggers._rates import samples_in
from lightning_wse.plugin._strategy import WSEStrategy
from lightning_wse.wafer._workload import Workload

# Splitting changes the rounding and the dropout masks, so it is not done unasked to save less than this.
_UNASKED = 2**30


def largest_fitting(workload: Workload, device: torch.device, budget: int | None, setting: Any) -> int:
    """Streaming moves saved activations out, so ``budget`` has to hold only the rest. Without it, all have to fit."""
    if budget is None:
        # Not what is free, which would make the results differ from run to run.
        memory = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
        needed, budget = workload.working_bytes + workload.saved_bytes, memory // 4
    else:
        needed = workload.working_bytes
    room = max(budget, _UNASKED) if setting is UNSET else budget
    passes = math.ceil(workload.samples / max(room * workload.samples // max(needed, 1), 1))
    return math.ceil(workload.samples / passes)


class MicroBatches:
    """``flags`` is the callbacks that give the size. By default they are the trainer's at each batch."""

    def __init__(self, command: str, flags: Sequence[Any] = ()) -> None:
        self._command = command
        self._flags = flags
        self._workloads: dict[Any, Workload | None] = {}
        # The largest shapes that are known to fit, so that a ragged loader is not counted batch by batch.
        self._whole: list[Any] = []
        self._search: _Search | None = None

    @contextlib.contextmanager
    def sized(self, trainer: TrainerView, batch: Any, by_default: bool = False) -> Iterator[int | None]:
        """Around the work on a batch. It yields None if that stays whole. ``by_default`` splits our own decoders."""
        setting, count = flag(self._flags or trainer.all_callbacks, MICRO_BATCH_SIZE, self._command), samples_in(batch)
        strategy: Any = getattr(trainer._lightning, "strategy", None)
        unasked = by_default and isinstance(strategy, WSEStrategy) and is_ours(trainer.model)
        if setting is None or strategy is None or (setting is UNSET and not unasked):
            yield None
            return
        if not getattr(trainer.model, "_bears_splitting", True):
            if setting is not UNSET:
                rank_zero_warn(
                    f"micro_batch_size has no effect on a {type(trainer.model).__name__}, whose loss needs the whole "
                    "batch."
                )
            yield None
            return
        if not count:
            raise ValueError(f"micro_batch_size: a {type(batch).__name__} has no samples to split. Set it to null.")
        fitting = functools.partial(self._fitting, trainer, batch, setting, strategy.root_device)
        if setting == "explore" or isinstance(setting, Mapping):
            if self._search is None:
                bounds = setting["explore"] if isinstance(setting, Mapping) else {}
                self._search = _Search(self._command, trainer.logger, strategy.broadcast, bounds, count, fitting)
            with self._search.trying(count, strategy.root_device, trainer.is_final_iteration) as size:
                yield size if size < count else None
            return
        size = setting if isinstance(setting, int) else fitting()
        yield size if size < count else None

    def _fitting(self, trainer: TrainerView, batch: Any, setting: Any, device: torch.device) -> int:
        key, count = shapes_of(batch), samples_in(batch)
        if any(_is_within(key, each) for each in self._whole):
            return count
        is_new = key not in self._workloads
        if is_new:
            try:
                self._workloads[key] = workload_of(trainer.model, batch, self._command)
            except Uncountable as error:
                self._workloads[key] = None
                rank_zero_warn(f"micro_batch_size: the model's batches are taken to fit whole, since {error}.")
        if (workload := self._workloads[key]) is None:
            return count
        engine = streaming_engine(trainer)
        size = largest_fitting(workload, device, None if engine is None else engine.budget, setting)
        if size == count:
            self._whole = [key, *(each for each in self._whole if not _is_within(each, key))]
        elif is_new and len(self._workloads) == 1 and trainer._is_global_zero:
            trainer.logger.info(f"In {self._command}, a batch of {count} runs as micro-batches of {size}, to fit.")
        return size


def _is_within(shapes: Any, others: Any) -> bool:
    sizes, limits = ([size for shape, _ in each for size in shape] for each in (shapes, others))
    return len(sizes) == len(limits) and all(map(operator.le, sizes, limits))


class _Search:
    """Gives each batch of the run another size, so that no work is wasted. It goes down until that stops paying."""

    def __init__(
        self,
        command: str,
        logger: logging.Logger,
        broadcast: Callable[[Any], Any],
        bounds: Mapping[str, Any],
        count: int,
        fitting: Callable[[], int],
    ) -> None:
        self._command, self._logger, self._broadcast = command, logger, broadcast
        least = min(bounds.get("min") or 1, count)
        most = max(min(bounds.get("max") or fitting(), count), least)
        sizes = {max(math.ceil(most / 2**halvings), least) for halvings in range(most.bit_length() + 1)}
        # The first batch warms up.
        self._pending = [most, *sorted(sizes, reverse=True)]
        self._rates: dict[int, float] = {}

    @property
    def _best(self) -> int:
        return max(self._rates, key=self._rates.__getitem__)

    @contextlib.contextmanager
    def trying(self, count: int, device: torch.device, is_last: bool) -> Iterator[int]:
        if not self._pending:
            yield self._best
            return
        size, start = self._pending.pop(0), time.perf_counter()
        yield size
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        self._rates[size] = self._broadcast(count / (time.perf_counter() - start))
        if sum(each < self._best for each in self._rates) >= 2:
            self._pending.clear()
        if is_last or not self._pending:
            rates = ", ".join(f"{each}: {rate:.4g}" for each, rate in self._rates.items())
            self._logger.info(
                f"In {self._command}, the best micro_batch_size{' so far' * bool(self._pending)} is {self._best}. "
                f"Samples a second by size: {rates}."
            )
