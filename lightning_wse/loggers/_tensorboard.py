"""TensorBoard events where Model Zoo puts them."""

import os
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import loggers
from lightning.pytorch.utilities import rank_zero_only

from lightning_wse._atomic import atomic_link
from lightning_wse.loggers._base import Logger
from lightning_wse.loggers._histogram import values_and_bins

_VALIDATION = re.compile(r"validate_\d+/")
# A larger tensor is recorded only as a histogram.
_MOST_ELEMENTS = 2**20


class TensorBoardLogger(Logger, loggers.TensorBoardLogger):
    """Writes to `events`. Later phases and reruns add to the same run.

    Args:
        summary_dir: The folder that holds `events`. By default `model_dir`, or Lightning's `default_root_dir`.
        legacy_event_dirs: Write to `train` and `eval` instead, without the `validate_<i>/` of validation tags.
    """

    def __init__(self, summary_dir: str | os.PathLike | None = None, legacy_event_dirs: bool = False) -> None:
        self.summary_dir = summary_dir
        self.legacy_event_dirs = legacy_event_dirs
        self._place(summary_dir)
        self._placed = summary_dir is not None
        self._starting = False

    def _place(self, folder: str | os.PathLike | None) -> None:
        options: dict[str, Any] = {"save_dir": folder or ".", "name": "", "version": "", "default_hp_metric": False}
        hparams = getattr(self, "hparams", {})
        loggers.TensorBoardLogger.__init__(self, sub_dir="train" if self.legacy_event_dirs else "events", **options)
        self._eval = loggers.TensorBoardLogger(sub_dir="eval", **options)
        self.hparams, self._placed = hparams, True
        self._writers: list[Any] = []

    @property
    def save_dir(self) -> Any:
        """None lets ModelCheckpoint use the Trainer's folder, as this logger is about to."""
        return super().save_dir if self._placed else None

    @property
    def experiment(self) -> Any:
        """Lightning asks for it before any hook has named the folder, and accepts that there is none."""
        if not self._placed:
            raise AttributeError("TensorBoardLogger has no writer until a trainer starts or summary_dir is given.")
        return self._noted(super().experiment)

    def _noted(self, writer: Any) -> Any:
        if not any(each is writer for each in self._writers):
            self._writers.append(writer)
        return writer

    def pre_setup(self, trainer: Any) -> None:
        if self.summary_dir is None:
            self.finalize()
            self._place(trainer.model_dir)

    def setup(self, trainer: Any) -> None:
        if trainer._is_global_zero and trainer.summary_dir != trainer.model_dir and "://" not in self.log_dir:
            for folder in (self.log_dir, trainer.summary_dir):
                os.makedirs(folder, exist_ok=True)
            atomic_link(Path(trainer.summary_dir).resolve() / "tf_events", Path(self.log_dir).resolve())

    def on_fit_start(self, trainer: Any, train_dataloader: Any, val_dataloader: Any, loop: Any) -> None:
        self._starting = True

    def on_train_batch_start(self, trainer: Any, model: Any, batch: Any, batch_idx: int) -> None:
        """Marks a restart, so that TensorBoard hides the steps which an interrupted run made after its checkpoint."""
        starting, self._starting = self._starting, False
        if starting and trainer._logging_step > 1 and trainer._is_global_zero:
            from tensorboard.compat.proto.event_pb2 import Event, SessionLog

            for writer in [self.experiment, *([self._noted(self._eval.experiment)] if self.legacy_event_dirs else [])]:
                writer.add_scalars("", {})  # Reopens a writer that an earlier run has closed.
                restart = Event(session_log=SessionLog(status=SessionLog.START))
                writer.file_writer.add_event(restart, trainer._logging_step)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._placed = True
        for tag, value in metrics.items():
            if self.legacy_event_dirs and (prefix := _VALIDATION.match(tag)):
                _write(self._noted(self._eval.experiment), tag[prefix.end() :], value, step)
            else:
                _write(self.experiment, tag, value, step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        loggers.TensorBoardLogger.log_hyperparams(self, params, *args, **kwargs)

    def on_validate_end(self, trainer: Any, model: Any, loop: Any) -> None:
        self.save()

    def on_save_checkpoint(self, trainer: Any, state_dict: dict) -> None:
        """Before the file exists, so that no checkpoint is ahead of the events."""
        self.save()

    @rank_zero_only
    def save(self) -> None:
        for writer in self._writers:
            writer.flush()
        if self._writers and self.hparams:
            super().save()

    @rank_zero_only
    def finalize(self, status: str | None = None) -> None:
        self.save()
        while self._writers:
            self._writers.pop().close()


def _write(writer: Any, tag: str, value: Any, step: int | None) -> None:
    if isinstance(value, Mapping):
        for key, each in value.items():
            _write(writer, f"{tag}/{key}", each, step)
        return
    if not isinstance(value, torch.Tensor):
        if hasattr(value, "columns") or (array := np.asarray(value)).dtype.kind not in "biuf":
            # An indented block stays as it is in TensorBoard's Markdown.
            writer.add_text(tag, textwrap.indent(str(value), "    "), step)
            return
        value = torch.tensor(array)
    value = value.detach().cpu().to_dense()
    if value.numel() == 1:
        writer.add_scalar(tag, value.item(), step)
        return
    # What TensorBoard's reader gives back unchanged.
    value = value.to(torch.promote_types(value.dtype, torch.float32) if value.is_floating_point() else torch.int64)
    if value.numel() <= _MOST_ELEMENTS:
        writer.add_tensor(tag, value, step)
    finite, bins = values_and_bins(value, 30)
    if finite.size:
        writer.add_histogram(f"{tag}/histogram", finite, step, bins=bins)
