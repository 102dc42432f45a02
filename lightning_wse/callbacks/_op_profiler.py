"""Records the operations of some steps, for a trace viewer."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from lightning_wse.callbacks._base import Callback, Outputs
from lightning_wse.callbacks._view import TrainerView

# The profiler keeps every event in memory.
_STEPS_WITHOUT_AN_END = 10


class OpProfiler(Callback):
    """Runs torch's profiler over a range of training steps, and writes `chrome_trace.json`.

    Args:
        start_step: The first step, counted as `global_step` is. -1 is the first of the fit.
        end_step: The last step. -1 makes it ten steps in all.
        host_activities: The hosts of a wafer cluster to profile. Here global rank 0 is profiled.
        outdir: The folder for the trace. By default the run's own.
    """

    def __init__(
        self,
        start_step: int = -1,
        end_step: int = -1,
        host_activities: list[str] | None = None,
        outdir: str | os.PathLike | None = None,
    ) -> None:
        for name, value in (("start_step", start_step), ("end_step", end_step)):
            if type(value) is not int or value < -1:
                raise ValueError(f"{name}={value!r} must be the number of a step, or -1.")
        if end_step != -1 and end_step < max(start_step, 1):
            raise ValueError(f"end_step={end_step} is before the first step to profile, {max(start_step, 1)}.")
        self.start_step = start_step
        self.end_step = end_step
        self.host_activities = host_activities
        self.outdir = outdir
        self._recording = ExitStack()
        self._last: int | None = None

    def notices(self) -> list[str]:
        return ["OpProfiler.host_activities"] if self.host_activities else []

    def on_enter_fit(
        self, trainer: TrainerView, stack: ExitStack, train_dataloader: Any, val_dataloader: Any, loop: Any
    ) -> None:
        self._last = None
        stack.enter_context(self._recording)

    def on_train_batch_start(self, trainer: TrainerView, model: Module, batch: Any, batch_idx: int) -> None:
        step = trainer._logging_step
        last = self.end_step
        if last == -1:
            last = (step if self.start_step == -1 else max(self.start_step, 1)) + _STEPS_WITHOUT_AN_END - 1
        if self._last is None and self.start_step <= step <= last and trainer._is_global_zero:
            self._last = last
            profiler = torch.profiler.profile()
            folder = Path(self.outdir or trainer.artifact_dir).expanduser()
            self._recording.callback(profiler.export_chrome_trace, str(folder / "chrome_trace.json"))
            folder.mkdir(parents=True, exist_ok=True)
            self._recording.enter_context(profiler)

    def on_train_batch_end(
        self, trainer: TrainerView, model: Module, outputs: Outputs, batch: Any, batch_idx: int
    ) -> None:
        if trainer.should_run_optimizer_step and trainer._logging_step == self._last:
            self._recording.close()

    def on_fit_end(self, trainer: TrainerView, loop: Any) -> None:
        if self._last is None and trainer._is_global_zero:
            trainer.logger.warning(
                "OpProfiler recorded nothing: this fit had no step between start_step=%d and end_step=%d.",
                self.start_step,
                self.end_step,
            )
