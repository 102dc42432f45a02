"""Model Zoo's Trainer, on Lightning's loop."""

import atexit
import contextlib
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from types import EllipsisType
from typing import Any, cast

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.data import sized_len
from torch.nn import Module
from torch.optim import Optimizer

from lightning_wse._lock import holding
from lightning_wse.callbacks import Callback, SparsityCallback, _globals
from lightning_wse.callbacks._checkpoint import Checkpoint
from lightning_wse.callbacks._jobs import job_of
from lightning_wse.callbacks._logging import Logging
from lightning_wse.callbacks._loops import GradientAccumulation, LoopCallback, TrainingLoop, ValidationLoop
from lightning_wse.callbacks._notices import idle_settings, notice_of
from lightning_wse.callbacks._precision import Precision
from lightning_wse.callbacks._workloads import workload_of
from lightning_wse.loggers import Logger
from lightning_wse.optim._build import build_schedulers
from lightning_wse.plugin._strategy import engine_of
from lightning_wse.trainer import _backend, _defaults
from lightning_wse.trainer._adapter import Adapter, Validating
from lightning_wse.trainer._data import as_list, loaders_in, opened
from lightning_wse.trainer._fit import Fit
from lightning_wse.trainer._folders import Folders
from lightning_wse.trainer._sources import Source, check_exists, matching
from lightning_wse.trainer._state import Saving
from lightning_wse.trainer._validation import Validation
from lightning_wse.wafer._projection import project
from lightning_wse.wafer._report import as_text

_alive: "weakref.WeakSet[Trainer]" = weakref.WeakSet()


class Trainer(Saving):
    """Trains and validates a model that takes a batch and returns its loss.

    Args:
        device: "CSX", "CPU" or "GPU". Give this or `backend`.
        backend: From `lightning_wse.backend`.
        model_dir: For checkpoints, events and logs.
        model: A module, or a function of no arguments. On the CSX backend a function's weights are born in MemoryX.
        optimizer: An optimizer, or a function of the model. Without one the Trainer only validates.
        schedulers: One or several, each a scheduler or a function of the optimizer.
        precision: By default float32, with no clipping.
        sparsity: What `SparsityCallback` takes, or a function that returns it. By default the weights are dense.
        loop: By default one epoch.
        checkpoint: By default nothing is saved, and the newest checkpoint in `model_dir` is loaded.
        logging: By default every step logs.
        callbacks: Model Zoo's or Lightning's. The defaults are added; an item `{"Name": None}` removes one.
        loggers: The same, for loggers.
        seed: Seeds torch before the model is built.
    """

    _owes_finalize = False

    def __init__(
        self,
        device: str | None = None,
        backend: _backend.Backend | None = None,
        model_dir: str | os.PathLike = "./model_dir",
        model: Module | Callable[[], Module] | None = None,
        optimizer: Optimizer | Callable[[Module], Optimizer] | None = None,
        schedulers: Any = None,
        precision: Precision | None = None,
        sparsity: Any = None,
        loop: LoopCallback | None = None,
        checkpoint: Checkpoint | None = None,
        logging: Logging | None = None,
        callbacks: Sequence[Any] | None = None,
        loggers: Sequence[Any] | None = None,
        seed: int | None = None,
    ) -> None:
        if (device is None) == (backend is None):
            raise ValueError("Give the Trainer exactly one of `device` and `backend`, such as device='CSX'.")
        if not callable(model):
            raise TypeError(f"model must be a torch module, or a function that makes one, not {model!r}.")
        if backend is not None and not isinstance(backend, _backend.Backend):
            raise TypeError(f"backend must come from lightning_wse.backend(...), and is {backend!r}.")
        self._configure(model_dir, precision, sparsity, loop, checkpoint, logging, callbacks, loggers)
        self.backend = backend or _backend.backend(str(device))
        self._notices += self.backend._settings.notices()
        self._join(self.backend._lightning())
        self.call("pre_setup")
        with self._building():
            self._build_model(model, seed)
            self._build_optimizer(optimizer, schedulers)
        self._set_up()

    def _configure(
        self,
        model_dir: str | os.PathLike,
        precision: Precision | None,
        sparsity: Any,
        loop: LoopCallback | None,
        checkpoint: Checkpoint | None,
        logging: Logging | None,
        callbacks: Sequence[Any] | None,
        loggers: Sequence[Any] | None,
    ) -> None:
        """Touches no file."""
        super().__init__()
        self.model_dir = Path(os.path.abspath(os.path.expanduser(model_dir)))
        self._precision = _checked("precision", precision or Precision(), Precision)
        self._loop = _checked("loop", loop or TrainingLoop(num_epochs=1), LoopCallback)
        self._checkpoint = _checked("checkpoint", checkpoint or Checkpoint(), Checkpoint)
        self._logging = _checked("logging", logging or Logging(), Logging)
        self._grad_accum = GradientAccumulation(getattr(self._loop, "grad_accum_steps", 1))
        self._machinery = (self._logging, self._precision, self._grad_accum, self._loop, self._checkpoint)
        everything = _defaults.with_defaults(as_list(callbacks), _defaults.CALLBACKS)
        everything = everything if sparsity is None else [SparsityCallback(sparsity), *everything]
        for each in everything:
            if isinstance(_checked("callbacks", each, pl.Callback), pl.callbacks.Checkpoint):
                raise ValueError(
                    f"callbacks: {type(each).__name__} saves Lightning's checkpoints, which this Trainer cannot load. "
                    "Use `checkpoint=Checkpoint(steps=...)`, and KeepNCheckpoints."
                )
        self.callbacks = [each for each in everything if isinstance(each, Callback)]
        self._lightning_callbacks = [each for each in everything if not isinstance(each, Callback)]
        loggers = _defaults.with_defaults(as_list(loggers), _defaults.LOGGERS)
        self.loggers = [_checked("loggers", each, pl.loggers.Logger) for each in loggers]
        self.optimizer, self.schedulers = None, []
        self._notices: list[str] = []
        self._notice_given = False
        self._fit: Fit | None = None
        self._adapter: Adapter | None = None

    def _join(self, lightning: pl.Trainer) -> None:
        """Takes its device and MemoryX from a Lightning Trainer, and makes this run's folders."""
        self._engine = engine_of(lightning.strategy)
        self._precision._choose(lightning.strategy.root_device, streams=self._engine is not None)
        self._folders = Folders(self.model_dir, writes=self._is_global_zero)
        self.summary_dir, self.artifact_dir = self._folders.summary, self._folders.artifacts

    def _building(self) -> contextlib.AbstractContextManager[None]:
        return self._engine.building() if self._engine else contextlib.nullcontext()

    def _build_model(self, model: Module | Callable[[], Module], seed: int | None) -> None:
        if seed is not None:
            torch.manual_seed(seed)
        self.model = _checked("model", model if isinstance(model, Module) else model(), Module)
        for callback in self.get_callbacks(Callback):
            callback._prepare_model(self.model)

    def _build_optimizer(self, optimizer: Optimizer | Callable[[Module], Optimizer] | None, schedulers: Any) -> None:
        if optimizer is None:
            if schedulers:
                raise ValueError("schedulers: they need an optimizer, and none was given.")
        else:
            built = optimizer if isinstance(optimizer, Optimizer) else optimizer(self.model)
            self.optimizer = _checked("optimizer", built, Optimizer)
            self.schedulers = build_schedulers(self.optimizer, as_list(schedulers))
        self._note_configuration()

    def _set_up(self) -> None:
        with self._folders.logging(self._logging.log_level):
            self.call("setup")
        self._owes_finalize = True
        _alive.add(self)

    def _without_effect(self) -> list[str]:
        return self._notices + idle_settings(self.all_callbacks)

    def _give_notice(self) -> None:
        if not self._notice_given and (names := self._without_effect()):
            self.logger.warning(notice_of(names))
        self._notice_given = True

    @property
    def loop(self) -> LoopCallback:
        return self._loop

    @property
    def logging(self) -> Logging:
        return self._logging

    @property
    def all_callbacks(self) -> list[Any]:
        """In the order in which hooks reach them. Lightning's own callbacks hear Lightning's hooks instead."""
        *first, checkpoint = self._machinery
        listed = (*self.callbacks, *self._lightning_callbacks)
        return [*first, *self.loggers, *listed, checkpoint, *_globals.registered.values()]

    @property
    def _work_dir(self) -> Path:
        return self._folders.work

    def fit(self, train_dataloader: Any, val_dataloader: Any = None, ckpt_path: Source | EllipsisType = ...) -> None:
        """Trains for as long as the loop says. A later call goes on from there.

        Args:
            train_dataloader: A `DataLoader` of ours or torch's, a data processor, or any iterable of batches.
            val_dataloader: One of those, or a list of them.
            ckpt_path: What to start from. By default the newest checkpoint in `model_dir`; None loads nothing.
        """
        self._check_fit()
        check_exists(ckpt_path)

        def load() -> None:
            self._load(self._autoloaded() if ckpt_path is ... else ckpt_path)

        if self.backend._settings.compile_only:
            self._log_projection(train_dataloader)
        fit = Fit(self, train_dataloader, loaders_in(val_dataloader), load)
        with holding(self.model_dir) if self._is_global_zero else contextlib.nullcontext():
            self._run("fit", Adapter(self, fit))

    def _log_projection(self, loader: Any) -> None:
        loop, opened_loader = cast(TrainingLoop, self._loop), opened(loader)
        workload = workload_of(self.model, next(iter(opened_loader)))
        job = job_of(
            self.model,
            workload,
            self.all_callbacks,
            "fit",
            system="CS-3",
            systems=self.backend.cluster_config.num_csx,
            batch_size=workload.samples * loop.grad_accum_steps,
            steps=(steps := loop._steps(self.global_step, sized_len(opened_loader))),
        )
        projection = project(job, steps)
        with self._folders.logging(self._logging.log_level):
            self.logger.info(as_text({"projection": projection}))

    def _check_fit(self) -> None:
        self._required_optimizer()
        if not isinstance(self._loop, TrainingLoop):
            raise ValueError(f"loop: fit needs a TrainingLoop, not a {type(self._loop).__name__}.")
        if self._running is not None:
            raise RuntimeError("fit was called from inside a run of the same Trainer.")
        self._loop._check_limited()

    def validate(
        self, val_dataloader: Any = None, ckpt_path: Source | EllipsisType = ..., loop: ValidationLoop | None = None
    ) -> None:
        """One validation with one loader. `ckpt_path` is as in `fit`."""
        if len(loaders_in(val_dataloader)) != 1:
            raise ValueError("validate takes exactly one val_dataloader. For none or several, use validate_all.")
        check_exists(ckpt_path)
        self._validate(self._validating_one(loaders_in(val_dataloader)[0], ckpt_path, loop))

    def _validating_one(self, loader: Any, ckpt_path: Source | EllipsisType, loop: ValidationLoop | None) -> Validating:
        if ckpt_path is ...:
            ckpt_path = None if self._fit else self._autoloaded()
        validation = Validation(self, loop or self._own_validation_loop)
        return lambda: (validation, validation.of_one(loader, ckpt_path))

    def validate_all(
        self,
        val_dataloaders: Any = None,
        ckpt_paths: Source | Sequence[Source] | EllipsisType = ...,
        loop: ValidationLoop | None = None,
    ) -> None:
        """Each checkpoint with each loader, and then the validation callbacks.

        Args:
            val_dataloaders: A loader, or a list of them.
            ckpt_paths: Paths, whose file names may be globs. By default every checkpoint in `model_dir`; None
                validates the weights as they are.
            loop: By default the Trainer's `eval_steps` apply.
        """
        self._validate(self._validating_all(loaders_in(val_dataloaders), self._checkpoints(ckpt_paths), loop))

    def _validating_all(self, loaders: list[Any], paths: Sequence[Source], loop: ValidationLoop | None) -> Validating:
        if not loaders and not self.validation_callbacks:
            raise ValueError("validate_all has nothing to run. Give it val_dataloaders, or a ValidationCallback.")
        validation = Validation(self, loop or self._own_validation_loop)
        return lambda: (validation, validation.of_all(loaders, paths, None, True))

    @property
    def _own_validation_loop(self) -> ValidationLoop | None:
        return self._loop if isinstance(self._loop, ValidationLoop) else None

    def _checkpoints(self, ckpt_paths: Source | Sequence[Source] | EllipsisType) -> Sequence[Source]:
        paths = self._checkpoint.get_all_checkpoints(self.model_dir) if ckpt_paths is ... else matching(ckpt_paths)
        if not paths:
            raise FileNotFoundError(f"There is no checkpoint in {self.model_dir} to validate. Name some in ckpt_paths.")
        return paths

    def _validate(self, validating: Validating) -> None:
        if self._adapter is None:
            self._run("validate", Adapter(self, validating=validating))
        else:
            self._adapter._validate_now(validating)

    def _run(self, command: str, adapter: Adapter) -> None:
        if self.backend._settings.checks_only:
            with self._folders.logging(self._logging.log_level):
                self.logger.warning(
                    f"The backend only checks (compile_only or validate_only), so {command} stops here."
                )
            return
        getattr(self.backend._lightning(), command)(adapter)

    def _finalize(self) -> None:
        due, self._owes_finalize = self._owes_finalize, False
        for callback in self.all_callbacks if due else ():
            if isinstance(callback, (Callback, Logger)):
                callback.finalize()

    def __del__(self) -> None:
        self._finalize()


@atexit.register
def _finalize_all() -> None:
    for trainer in list(_alive):
        trainer._finalize()


def _checked(name: str, value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{name}: expected a {kind.__name__}, and got {value!r}.")
    return value
