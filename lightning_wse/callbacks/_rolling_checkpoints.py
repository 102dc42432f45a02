"""Saves permanent checkpoints by the step, and one temporary checkpoint by the clock."""

import os
import re
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import lightning.pytorch as pl

from lightning_wse._checks import check_counts, check_thresholds
from lightning_wse._lock import holding
from lightning_wse.callbacks._stepping import falls_on, is_last_step
from lightning_wse.plugin._lightning import progress
from lightning_wse.plugin._lightning.signals import SIGTERM_FILE
from lightning_wse.plugin._lightning.steps import FindsLast

_NAME = re.compile(r"step-(\d+)(\.temporary)?\.ckpt")


def newest_in(folder: Path) -> Path | None:
    """By its step, which a copy of the folder does not change."""
    return max((each for each in folder.glob("step-*") if _NAME.fullmatch(each.name)), key=_step_of, default=None)


def _step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-").partition(".")[0])


class RollingCheckpoints(FindsLast):
    """Writes `step-<s>.ckpt` and `step-<s>.temporary.ckpt`, where s counts from 0. `ckpt_path="last"` takes the newest.

    A temporary one, and that of a SIGTERM, is deleted once the next checkpoint is complete.

    Args:
        dirpath: A local folder, which one run may use at a time.
        every_n_steps: A permanent one follows each step whose s is a multiple of this above 0, and always the last.
        save_interval: A temporary one is written once so many seconds have passed since either kind.
    """

    def __init__(
        self, dirpath: str | os.PathLike, every_n_steps: int | None = None, save_interval: float = 600
    ) -> None:
        check_counts(1, every_n_steps=every_n_steps)
        check_thresholds(save_interval=save_interval)
        if "://" in os.fspath(dirpath):
            raise ValueError(f"dirpath must be a local folder, and is {dirpath}. ModelCheckpoint writes remote files.")
        self._folder = Path(dirpath).expanduser().absolute()
        super().__init__(self._folder)
        self.every_n_steps = every_n_steps
        self.save_interval = save_interval
        self._lock = ExitStack()
        self._saved_at = 0.0

    def _newest(self) -> str | None:
        return None if (path := newest_in(self._folder)) is None else str(path)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._lock.enter_context(holding(self._folder))

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._lock.close()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._lock.close()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._saved_at = time.monotonic()
        newest = trainer.strategy.broadcast(newest_in(self._folder))
        if newest and _step_of(newest) >= trainer.global_step and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            raise ValueError(
                f"this fit starts at step {trainer.global_step}, and would mix its checkpoints with later ones, such "
                f"as {newest}. Resume with ckpt_path='last', move those away, or use another folder."
            )

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if progress.accumulating(trainer):
            return
        if falls_on(trainer.global_step, self.every_n_steps, first=1) or is_last_step(trainer):
            self._save(trainer, self._path(trainer))
        elif trainer.strategy.broadcast(time.monotonic() - self._saved_at >= self.save_interval):
            self._save(trainer, self._path(trainer, ".temporary"))

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """For a run that stops early."""
        if trainer.global_step and not trainer.strategy.broadcast(self._path(trainer).exists()):
            self._save(trainer, self._path(trainer))

    def _path(self, trainer: pl.Trainer, kind: str = "") -> Path:
        return self._folder / f"step-{trainer.global_step - 1}{kind}.ckpt"

    def _save(self, trainer: pl.Trainer, path: Path) -> None:
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        trainer.save_checkpoint(path, weights_only=False)
        self._saved_at = time.monotonic()
        for each in self._folder.iterdir() if trainer.is_global_zero else ():
            match = _NAME.fullmatch(each.name)
            if each != path and (each.name == SIGTERM_FILE or (match and match[2])):
                each.unlink(missing_ok=True)
