"""Keeps a moving average of the weights, and shows it to validation, the harnesses and exports."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.nn import Module
from torch.optim.swa_utils import get_ema_multi_avg_fn

from lightning_wse.callbacks._norms import streaming_engine
from lightning_wse.callbacks._sparsity import SparsityCallback
from lightning_wse.callbacks._stepping import StepCallback, copy_of
from lightning_wse.optim._checks import check_number
from lightning_wse.plugin._lightning.steps import around_validations
from lightning_wse.plugin._patching import swapped
from lightning_wse.streaming._shards import is_split, local, split_like

VERSION = 1
PREFIX = "ema/"


class WeightEMA(StepCallback):
    """After each step, `average = beta * average + (1 - beta) * weight`, starting from the weights that a fit loads.

    Each validation runs once more on the average, with `ema/` before its names. The harnesses and the exports use only
    the average. It covers the trainable parameters, in at least float32, and under streaming it lives in MemoryX.

    Args:
        beta: The share of the average that each step keeps.
    """

    _needs_state = True

    def __init__(self, beta: float) -> None:
        super().__init__()
        check_number("beta", beta, below=1)
        self.beta = beta
        self._average: dict[str, Tensor] = {}
        self._step = 0
        # Still in the checkpoint's file.
        self._saved: dict[str, Tensor] = {}
        self._owners: weakref.WeakSet[Module] = weakref.WeakSet()

    def _copied_bytes(self, module: Module) -> int:
        """For whoever makes room in MemoryX."""
        return sum(each.numel() * _wide(each).itemsize for each in _trainable(module).values())

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if pl_module not in self._owners:
            self._average, self._owners = {}, weakref.WeakSet([pl_module])
        if stage in ("fit", "validate"):
            self._patches.enter_context(around_validations(trainer, lambda run: self._validate_both(trainer, run)))

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        is_loaded = bool(self._saved)
        self._take_saved(trainer)
        self._step = min(self._step, trainer.global_step) if is_loaded else trainer.global_step

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        """Not sooner, since another callback may prune or replace the weights as training starts."""
        self._cover(trainer)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Defined, so that WSEStrategy saves on SIGTERM only once the weights are back in their place."""

    def _take_saved(self, trainer: pl.Trainer) -> None:
        saved, self._saved = self._saved, {}
        for name, weight in trainer.lightning_module.named_parameters() if saved else ():
            self._average.pop(name, None)
            if name in saved:
                value = saved.pop(name).to(weight.device, _wide(weight))
                self._average[name] = split_like(weight, value) if is_split(weight) else copy_of(trainer, value)

    def _cover(self, trainer: pl.Trainer) -> None:
        """A weight that has just become trainable starts its average now."""
        weights, engine = _trainable(trainer.lightning_module), streaming_engine(trainer)
        for name, weight in weights.items():
            if name not in self._average:
                self._average[name] = copy_of(trainer, weight.detach().to(_wide(weight)))
            elif engine is not None:
                engine.take_in(self._average[name])
            elif self._average[name].device != weight.device:
                self._average[name] = self._average[name].to(weight.device)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self._catch_up(trainer)

    def _catch_up(self, trainer: pl.Trainer) -> None:
        """Whoever reads the average calls this too, so the order of the callbacks does not matter."""
        self._take_saved(trainer)
        if trainer.state.fn != "fit" or trainer.sanity_checking or trainer.global_step <= self._step:
            return
        self._step = trainer.global_step
        averages = self._pairs(trainer.lightning_module)
        pairs = [(local(average), local(weight)) for weight, average in averages.items()]
        if alike := [pair for pair in pairs if pair[0].dtype == pair[1].dtype]:
            # As lists, which the engine reads ahead through.
            get_ema_multi_avg_fn(self.beta)(*map(list, zip(*alike, strict=True)), None)
        for average, weight in pairs:
            if average.dtype != weight.dtype:
                average.mul_(self.beta).add_(weight.detach(), alpha=1 - self.beta)
        # Otherwise a weight that is pruned on the way would only fade, and the average would not be sparse.
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            for weight in callback._weights() if isinstance(callback, SparsityCallback) else ():
                if weight in averages:
                    local(averages[weight]).masked_fill_(local(weight.detach()) == 0, 0)

    def _pairs(self, module: Module) -> dict[Tensor, Tensor]:
        return {each: self._average[name] for name, each in module.named_parameters() if name in self._average}

    @contextlib.contextmanager
    def applied(self, trainer: pl.Trainer) -> Iterator[None]:
        """Meanwhile the module's parameters hold the average. Do not train or save a checkpoint inside it."""
        self._catch_up(trainer)
        with contextlib.ExitStack() as stack:
            for weight, average in self._pairs(trainer.lightning_module).items():
                if is_split(weight):
                    stack.callback(local(weight).copy_, local(weight).clone())
                    local(weight).copy_(local(average))
                else:
                    # Only the storage changes hands, so nothing is read or written.
                    stack.callback(setattr, weight, "data", weight.data)
                    is_alike = average.dtype == weight.dtype
                    weight.data = average if is_alike else copy_of(trainer, average.to(weight.dtype))
            yield

    def _validate_both(self, trainer: pl.Trainer, run: Callable[[], list[dict]]) -> list[dict]:
        self._catch_up(trainer)
        if trainer.sanity_checking or not self._average:
            return run()
        module = trainer.lightning_module
        log = module.log

        def log_with_prefix(name: str, *args: Any, **kwargs: Any) -> None:
            log(PREFIX + name, *args, **kwargs)

        # Other callbacks hear of one validation, and training draws the numbers that it would without this one.
        with (
            isolate_rng(),
            self.applied(trainer),
            swapped(trainer, callbacks=[self]),
            swapped(module, log=log_with_prefix),
        ):
            averaged = run()
        return [own | other for own, other in zip(run(), averaged, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        return {"version": VERSION, "step": self._step, "weights": dict(self._saved or self._average)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_version(state_dict, VERSION)
        self._saved, self._step = dict(state_dict["weights"]), state_dict["step"]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_owners": ()}


def _trainable(module: Module) -> dict[str, Tensor]:
    named = module.named_parameters()
    return {name: each for name, each in named if each.requires_grad and not torch.nn.parameter.is_lazy(each)}


def _wide(weight: Tensor) -> torch.dtype:
    """In 16 bits, most of each step's small change would be rounded away."""
    return torch.promote_types(weight.dtype, torch.float32)


def _average_of(trainer: pl.Trainer | None) -> WeightEMA | None:
    return next((each for each in getattr(trainer, "callbacks", ()) if isinstance(each, WeightEMA)), None)


def averaged(trainer: pl.Trainer | None) -> contextlib.AbstractContextManager[None]:
    """It does nothing in a run without an average."""
    ema = _average_of(trainer)
    return contextlib.nullcontext() if ema is None or trainer is None else ema.applied(trainer)


def averaged_state(trainer: pl.Trainer | None, module: Module) -> dict[str, Any]:
    """The module's `state_dict`, with the average in place of each weight that has one."""
    ema, state = _average_of(trainer), module.state_dict()
    if ema is None or trainer is None:
        return state
    ema._catch_up(trainer)
    pairs = ema._pairs(module)
    return state | {
        name: pairs[each] for name, each in module.named_parameters(remove_duplicate=False) if each in pairs
    }
