"""Reports how much of the device a training segment has used."""

from typing import Any

from torch.nn import Module

from lightning_wse.callbacks._performance import Performance
from lightning_wse.callbacks._view import TrainerView


class FlopUtilization(Performance):
    """After each training segment, logs the measured FLOP rate, and the projected figures under names of their own."""

    # Of this device's speed at one large matrix product.
    flops_utilization: float | None = None

    def on_train_end(self, trainer: TrainerView, model: Module, loop: Any, loop_idx: int) -> None:
        super().on_train_end(trainer, model, loop, loop_idx)
        if not trainer._is_global_zero:
            return
        figures = self._figures(trainer)
        self.flops_utilization = figures["flops_utilization"]
        if self.flops_utilization is None:
            return
        if not self._is_default:  # The default tags are Model Zoo's.
            trainer.log_metrics(**{name: value for name, value in figures.items() if isinstance(value, float)})
        line = (
            f"Measured here: {figures['flops_per_sec'] / 1e9:,.1f} GFLOP/s, {self.flops_utilization:.0%} of the device."
        )
        if rate := figures["projected_samples_per_sec"]:
            line += (
                f" Projected on {figures['projected_num_csx']} {figures['projected_system']}: {rate:,.1f} samples/s."
            )
        trainer.logger.info(line)
