"""Turns SIGTERM, and SLURM's signal to requeue, into requests that wait for a safe point."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_wse.plugin._patching import swapped

log = logging.getLogger("lightning.pytorch")
SIGTERM_FILE = "last-sigterm.ckpt"


class Signals:
    """A handler runs between any two lines, such as two pieces of an optimizer step, or two collectives."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self._trainer = trainer
        self._connector = trainer._signal_connector
        self._requeue = self._connector._slurm_sigusr_handler_fn
        self.stop_signal = 0
        self.requeue_signal = 0

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Lightning registers these later, along with any handler of the user's."""
        handlers: dict[str, Any] = {"_sigterm_notifier_fn": self._on_sigterm}
        if self._trainer.state.fn == TrainerFn.FITTING:
            handlers["_slurm_sigusr_handler_fn"] = self._on_requeue
        with swapped(self._connector, **handlers):
            yield

    def _on_sigterm(self, signal: int, _: object) -> None:
        first, self.stop_signal = not self.stop_signal, signal
        if self._trainer.state.fn != TrainerFn.FITTING:
            # There is nothing to save. This is Lightning's own handler, less its broadcast.
            self._connector.received_sigterm = True
            if first and self._trainer.strategy.launcher is not None:
                self._trainer.strategy.launcher.kill(signal)

    def _on_requeue(self, signal: int, _: object) -> None:
        self.requeue_signal = signal

    def requeue(self, signal: int) -> None:
        self.requeue_signal = 0
        self._requeue(signal, None)  # type: ignore[arg-type]

    def raise_stop(self) -> None:
        self._connector.received_sigterm = True
        raise SIGTERMException

    def stop(self, path: str | None) -> None:
        self._connector.received_sigterm = True
        if path is not None:
            self._trainer.save_checkpoint(path, weights_only=False)
        if self._trainer.is_global_zero:
            saved = f"saved {path}. To continue, run again with ckpt_path='last' or that path"
            log.warning(
                f"SIGTERM: stopped at step {self._trainer.global_step} and {saved if path else 'saved nothing'}."
            )
        self.raise_stop()


def sigterm_checkpoint(trainer: "pl.Trainer") -> str:
    """A path that the same script finds again, which rules out a logger's numbered folder. Ask before `setup`."""
    folders = [each.dirpath for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
    folder = next(filter(None, folders), None)
    if folder is None and (logger := trainer.logger) is not None:
        named = isinstance(logger, (CSVLogger, TensorBoardLogger)) and isinstance(logger._version, str)
        version = [str(logger.version)] if named else []
        folder = os.path.join(logger.save_dir or trainer.default_root_dir, str(logger.name), *version)
    return os.path.join(folder or os.path.join(trainer.default_root_dir, "checkpoints"), SIGTERM_FILE)


def is_source_and_last(trainer: "pl.Trainer", path: str) -> bool:
    """Whether this run resumed from ``path``, and `ckpt_path="last"` would take it again."""
    if os.path.abspath(str(trainer.ckpt_path)) != os.path.abspath(path) or not get_filesystem(path).exists(path):
        return False
    last = trainer._checkpoint_connector._parse_ckpt_path(
        TrainerFn.FITTING, "last", model_provided=True, model_connected=True
    )
    return os.path.abspath(str(last)) == os.path.abspath(path)


def _warn_if_overtaken(path: str) -> None:
    files = get_filesystem(path)
    beside = [each for each in files.ls(os.path.dirname(path), detail=False) if each.endswith((".ckpt", ".mdl"))]
    newest = max(filter(files.exists, beside), key=files.modified)
    if files.modified(newest) > files.modified(path):
        rank_zero_warn(f"ckpt_path='last' takes {path}, but {newest} is newer. To use that one, pass its path.")


def count_as_last(path_for: Callable[["pl.Trainer"], str | None]) -> None:
    """Makes `ckpt_path="last"` consider the file that ``path_for`` names, if it names one.

    This changes Lightning's class, because the path is resolved before a strategy first hears of its Trainer.
    """
    parse = _CheckpointConnector._parse_ckpt_path

    @functools.wraps(parse)
    def parse_ckpt_path(self: _CheckpointConnector, state_fn: TrainerFn, ckpt_path: Any, **options: Any) -> Any:
        path = path_for(self.trainer) if ckpt_path == "last" else None
        if path is None or not get_filesystem(path).exists(path):
            return parse(self, state_fn, ckpt_path, **options)
        # Lightning picks the newest of the files that these callbacks name.
        finder = ModelCheckpoint()
        with (
            swapped(finder, _find_last_checkpoints=lambda trainer: {path}),
            swapped(self.trainer, callbacks=[*self.trainer.callbacks, finder]),  # type: ignore[attr-defined]
        ):
            last = parse(self, state_fn, ckpt_path, **options)
        # A run that is ending asks too, in order to replace the file.
        if self.trainer.fit_loop._data_fetcher is None and os.path.abspath(str(last)) == os.path.abspath(path):
            _warn_if_overtaken(path)
        return last

    _CheckpointConnector._parse_ckpt_path = parse_ckpt_path  # type: ignore[method-assign,assignment]
