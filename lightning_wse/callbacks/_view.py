"""What a Model Zoo hook receives as `trainer`."""

import abc
import contextlib
import logging
import math
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import lightning.pytorch as pl
import numpy as np
from lightning.pytorch.loggers import Logger as LightningLogger
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_wse.callbacks._base import Callback, ValidationCallback
from lightning_wse.loggers import Logger

Kind = TypeVar("Kind")

live: "weakref.WeakSet[TrainerView]" = weakref.WeakSet()


def scalars_of(metrics: dict[str, Any]) -> dict[str, float]:
    """The entries that are single numbers, as Python's."""
    single = {
        name: each.item() if isinstance(each, (Tensor, np.ndarray, np.generic)) else each
        for name, each in metrics.items()
        if math.prod(getattr(each, "shape", ())) == 1
    }
    return {name: each for name, each in single.items() if isinstance(each, (int, float))}


class TrainerView(abc.ABC):
    """The part that `lightning_wse.Trainer` and the bridge in a plain Lightning Trainer have in common."""

    model: Module
    optimizer: Optimizer | None
    schedulers: Sequence[Any]
    loggers: Sequence[Any]
    model_dir: Path
    # This run's folder in `model_dir`, and the one for its logs and other files.
    summary_dir: Path
    artifact_dir: Path

    def __init__(self) -> None:
        self._scopes: list[str] = []
        self._val_dataloaders: list[Any] = []
        live.add(self)

    @property
    @abc.abstractmethod
    def all_callbacks(self) -> Sequence[Any]:
        """Every callback and logger, in the order in which hooks reach them."""

    @property
    @abc.abstractmethod
    def global_step(self) -> int: ...

    @property
    @abc.abstractmethod
    def should_run_optimizer_step(self) -> bool:
        """False while gradients are still accumulating."""

    @property
    @abc.abstractmethod
    def is_log_step(self) -> bool: ...

    @property
    @abc.abstractmethod
    def is_first_iteration(self) -> bool: ...

    @property
    @abc.abstractmethod
    def is_final_iteration(self) -> bool: ...

    @property
    @abc.abstractmethod
    def _lightning(self) -> "pl.Trainer | None":
        """The Lightning Trainer that is running, if one is."""

    @property
    @abc.abstractmethod
    def _logging_step(self) -> int:
        """Inside a training step, the step that it is about to complete."""

    @property
    @abc.abstractmethod
    def _step_loss(self) -> Tensor | None:
        """In a hook that ends a batch, its loss over all ranks; in training, over the whole accumulation so far."""

    @property
    def _optimizers(self) -> list[Optimizer]:
        return [] if self.optimizer is None else [self.optimizer]

    @property
    def _work_dir(self) -> Path:
        """For the files of the current training segment or validation. It exists, on global rank 0."""
        return self.artifact_dir

    @property
    def _params(self) -> dict[str, Any] | None:
        """The Model Zoo file that this run came from, if any."""
        return None

    def _write_checkpoint(self, state: dict[str, Any], path: str | Path) -> None:
        """Writes ``state`` as it is, without any hook. Every rank calls it."""
        raise NotImplementedError(f"{type(self).__name__} cannot write checkpoints.")

    @property
    def _is_global_zero(self) -> bool:
        return getattr(rank_zero_only, "rank", 0) == 0

    @property
    def is_tracing(self) -> bool:
        """Always false: only a wafer's compiler traces the model."""
        return False

    @property
    def logger(self) -> logging.Logger:
        return logging.getLogger("lightning_wse.trainer")

    @property
    def validation_callbacks(self) -> list[ValidationCallback]:
        return self.get_callbacks(ValidationCallback)

    def get_callbacks(self, callback_type: type[Kind]) -> list[Kind]:
        return [each for each in self.all_callbacks if isinstance(each, callback_type)]

    def get_callback(self, callback_type: type[Kind]) -> Kind | None:
        return next(iter(self.get_callbacks(callback_type)), None)

    def call(self, hook_name: str, *args: Any, **kwargs: Any) -> None:
        """Calls the hook, with this trainer first, on every callback that has it."""
        for callback in self.all_callbacks:
            # One of Lightning's own has hooks of the same names and other arguments.
            if isinstance(callback, pl.Callback) and not isinstance(callback, Callback):
                continue
            if callable(hook := getattr(callback, hook_name, None)):
                hook(self, *args, **kwargs)

    @contextlib.contextmanager
    def on_exception(self, hook: str) -> Iterator[None]:
        """Passes an exception to `on_<hook>_exception`, then raises it again."""
        try:
            yield
        except Exception as error:
            self.call(f"on_{hook}_exception", error)
            raise

    @property
    def name_scope_path(self) -> str:
        return "/".join(self._scopes)

    @contextlib.contextmanager
    def name_scope(self, name: str) -> Iterator[None]:
        """Prefixes the tags that are logged inside it."""
        self._scopes.append(name)
        try:
            yield
        finally:
            self._scopes.pop()

    def get_val_dataloader_scope(self, val_dataloader: Any) -> str:
        if not any(val_dataloader is seen for seen in self._val_dataloaders):
            self._val_dataloaders.append(val_dataloader)
        return f"validate_{[id(seen) for seen in self._val_dataloaders].index(id(val_dataloader))}"

    def log_metrics(self, /, **values: Any) -> None:
        """Sends the values to every logger, if this is a step that logs."""
        if not values or not self.is_log_step or not self._is_global_zero:
            return
        prefix = f"{self.name_scope_path}/" if self._scopes else ""
        metrics = {prefix + name: _kept(each) for name, each in values.items()}
        for logger in self.loggers:
            self._send(logger, metrics)

    def _send(self, logger: Any, metrics: dict[str, Any]) -> None:
        if isinstance(logger, LightningLogger) and not isinstance(logger, Logger):
            # Lightning promises its loggers nothing but numbers.
            metrics = scalars_of(metrics)
        if metrics:
            logger.log_metrics(dict(metrics), self._logging_step)

    def log_metrics_in_step_closure(self, /, **values: Any) -> None:
        """The same as `log_metrics`, since no result has to come back from a wafer."""
        self.log_metrics(**values)


def _kept(value: Any) -> Any:
    """A logger may hold on to a tensor, which may be a weight or a running sum."""
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
