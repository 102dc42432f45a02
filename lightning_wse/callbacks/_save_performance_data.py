"""Writes down how fast each training segment and validation was."""

import json
from typing import Any

from torch.nn import Module

from lightning_wse._atomic import atomic_write
from lightning_wse.callbacks._performance import Performance
from lightning_wse.callbacks._view import TrainerView


class SavePerformanceData(Performance):
    """Writes `performance.json` at the end of each training segment and validation."""

    def on_train_end(self, trainer: TrainerView, model: Module, loop: Any, loop_idx: int) -> None:
        super().on_train_end(trainer, model, loop, loop_idx)
        self._save(trainer)

    def on_validate_end(self, trainer: TrainerView, model: Module, loop: Any) -> None:
        self._save(trainer)

    def _save(self, trainer: TrainerView) -> None:
        if not trainer._is_global_zero:
            return
        meter = self._meter
        figures = {
            "total_samples": meter.samples,
            "total_time": meter.seconds,
            "rate": meter.rate,
            "global_rate": meter.global_rate,
            "samples_per_sec": meter.global_rate,
            **self._figures(trainer),
        }
        with atomic_write(trainer._work_dir / "performance.json") as file:
            file.write(json.dumps(figures, indent=2).encode())
