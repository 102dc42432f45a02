"""The loss and the rates, on the console and in the other loggers."""

from collections.abc import Mapping
from typing import Any

from lightning_wse.loggers._base import Logger
from lightning_wse.loggers._rates import Metered


class ProgressLogger(Metered, Logger):
    """Prints a line on each log step, and logs `loss` and the sample and step rates."""

    def __init__(self) -> None:
        super().__init__()
        self._loss_sum: Any = 0.0
        self._loss_count = 0

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """It prints what it measures itself, not what others log."""

    def on_train_batch_end(self, trainer: Any, model: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_end(trainer, model, outputs, batch, batch_idx)
        if trainer.is_log_step:
            loss = trainer._step_loss
            if loss is not None:
                trainer.log_metrics(loss=loss)
            self._log_rates(trainer)
            self._print(trainer, "Train", f"Step={trainer._logging_step}", loss)

    def on_validate_start(self, trainer: Any, model: Any, val_dataloader: Any, loop: Any) -> None:
        super().on_validate_start(trainer, model, val_dataloader, loop)
        self._loss_sum, self._loss_count = 0.0, 0

    def on_validate_batch_end(self, trainer: Any, model: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        super().on_validate_batch_end(trainer, model, outputs, batch, batch_idx)
        loss = trainer._step_loss
        if loss is not None:
            self._loss_sum, self._loss_count = self._loss_sum + loss.detach().double(), self._loss_count + 1
        if trainer.is_log_step:
            self._print(trainer, "Eval", f"GlobalStep={trainer.global_step}, Batch={batch_idx + 1}", loss)

    def on_validate_end(self, trainer: Any, model: Any, loop: Any) -> None:
        """Every batch of a validation has the same step, so the loggers get one value for all."""
        self._log_rates(trainer)
        if self._loss_count:
            loss = float(self._loss_sum) / self._loss_count
            trainer.log_metrics(loss=loss)
            if trainer._is_global_zero:
                trainer.logger.info("Avg Eval Loss: %.5f", loss)

    def _log_rates(self, trainer: Any) -> None:
        meter = self._meter
        trainer.log_metrics(
            local_samples_per_sec=meter.rate, avg_samples_per_sec=meter.global_rate, avg_steps_per_sec=meter.step_rate
        )

    def _print(self, trainer: Any, stage: str, place: str, loss: Any) -> None:
        if not trainer._is_global_zero:
            return
        # The device that really computes, whichever backend the run names.
        on_gpu = trainer._lightning is not None and trainer._lightning.strategy.root_device.type != "cpu"
        parts = [f"| {stage} Device={'GPU' if on_gpu else 'CPU'}", place]
        parts += [] if loss is None else [f"Loss={float(loss):.5f}"]
        parts += [f"Rate={self._meter.rate:.2f} samples/sec", f"GlobalRate={self._meter.global_rate:.2f} samples/sec"]
        trainer.logger.info(", ".join(parts))
