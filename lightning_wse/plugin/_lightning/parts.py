"""Lets one of Lightning's steps be made of several passes."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.loops.utilities import _block_parallel_sync_behavior
from torch import Tensor

from lightning_wse.plugin._patching import swapped

# Forward and backward, from a batch, its share of the loss, and whether it is the first and the last, to its outputs.
RunPart = Callable[[Any, float, bool, bool], dict[str, Any]]

_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "max": torch.max, "min": torch.min}


def training_through(
    trainer: "pl.Trainer", train: Callable[[Any, RunPart], dict[str, Any]]
) -> contextlib.AbstractContextManager[None]:
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    make = loop._make_closure

    def make_closure(kwargs: Any, optimizer: Any, batch_idx: int) -> Any:
        def run(batch: Any, share: float, is_first: bool, is_last: bool) -> dict[str, Any]:
            part = make(kwargs | {next(iter(kwargs)): batch}, optimizer, batch_idx)
            if (backward := part._backward_fn) is not None and share != 1:
                part._backward_fn = lambda loss: backward(loss * share)
            part._zero_grad_fn = part._zero_grad_fn if is_first else None
            with _block_parallel_sync_behavior(trainer.strategy, block=not is_last):
                return part.closure().asdict()

        def closure(*_: Any, **__: Any) -> ClosureResult:
            outputs = train(next(iter(kwargs.values())), run)
            return ClosureResult(outputs.pop("loss", None), extra=outputs)

        whole = make(kwargs, optimizer, batch_idx)
        vars(whole)["closure"] = closure
        return whole

    return swapped(loop, _make_closure=make_closure)


class JoinedLogs(contextlib.ExitStack):
    """Holds back what ``step`` logs for each part, and logs it once for the batch."""

    def __init__(self, module: "pl.LightningModule", step: str) -> None:
        super().__init__()
        self.share = 1.0
        self._module, self._step, self._log = module, step, module.log
        self._calls: dict[str, list[Any]] = collections.defaultdict(list)
        self.push(lambda kind, *_: kind is None and self._flush())
        self.enter_context(swapped(module, log=self._hold))

    def _hold(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if self._module._current_fx_name == self._step and isinstance(value, (Tensor, int, float)):
            number = torch.as_tensor(value, device=self._module.device).detach().float().squeeze()
            self._calls[name].append((number, self.share, args, kwargs))
        else:
            self._log(name, value, *args, **kwargs)

    def _flush(self) -> bool:
        with swapped(self._module, _current_fx_name=self._step):
            for name, calls in self._calls.items():
                values, shares, args, options = zip(*calls, strict=True)
                kwargs, stacked = dict(options[-1]), torch.stack(values)
                if kwargs.get("batch_size"):
                    kwargs["batch_size"] = sum(each["batch_size"] for each in options)
                given = kwargs.get("reduce_fx", "mean")
                reduce = _REDUCTIONS.get(getattr(given, "__name__", given))
                mean = (stacked * stacked.new_tensor(shares)).sum() / sum(shares)
                self._log(name, mean if reduce is None else reduce(stacked), *args[-1], **kwargs)
        return False
