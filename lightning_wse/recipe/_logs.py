"""Makes the phases of a run, and its restarts, one run to the loggers."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from lightning_wse.plugin._lightning import phases as loops


class OneLog(Callback):
    def __init__(self, versions: dict[str, int | str], *, restart: bool) -> None:
        self._versions = versions
        self._repeats_steps = restart
        self._flush_due = False

    def join(self, trainer: Trainer, step: int) -> None:
        """Before the Trainer's call, which would choose new folders."""
        for key, logger in loops.numbered_loggers(trainer).items():
            if key in self._versions:
                loops.set_version(logger, self._versions[key])
            elif trainer.is_global_zero:
                self._versions[key] = logger.version
        loops.keep_tables(trainer)
        loops.set_logged_steps(trainer, step)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # A restart does not repeat the steps before a checkpoint, so a kill must not lose their points.
        _flush(trainer)
        self._flush_due = True  # The step that saves is logged only afterwards.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._withdraw_repeated_steps(trainer)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._withdraw_repeated_steps(trainer)
        if self._flush_due:
            self._flush_due = False
            _flush(trainer)

    def _withdraw_repeated_steps(self, trainer: Trainer) -> None:
        repeats, self._repeats_steps = self._repeats_steps, False
        for logger in trainer.loggers if repeats and trainer.is_global_zero else ():
            if isinstance(logger, TensorBoardLogger):
                # TensorBoard drops the earlier points from this step on. Its reader ignores the first such event.
                for _ in range(2):
                    event = Event(session_log=SessionLog(status=SessionLog.START))
                    logger.experiment.file_writer.add_event(event, loops.logged_steps(trainer))


def _flush(trainer: Trainer) -> None:
    for logger in trainer.loggers if trainer.is_global_zero else ():
        logger.experiment.flush() if isinstance(logger, TensorBoardLogger) else logger.save()
