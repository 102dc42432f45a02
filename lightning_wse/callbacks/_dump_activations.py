"""Writes every module's output and its gradient to a file."""

import itertools
import os
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from lightning_wse.callbacks._base import Outputs
from lightning_wse.callbacks._tap import Tapping
from lightning_wse.callbacks._view import TrainerView


class DumpActivations(Tapping):
    """Writes each training batch's tensors to `act_dumps.npz`, as `step_<n>/batch_<i>/<tensor>`, as they are computed.

    Args:
        outdir: The folder. By default, `act_dumps` in the model directory.
        buffer_steps: Finish the file after this many steps, and go on in `act_dumps_1.npz` and so on. A file can be
            read only once it is finished. By default a fit has one file.
    """

    def __init__(self, outdir: str | os.PathLike | None = None, buffer_steps: int | None = None) -> None:
        if buffer_steps is not None and (type(buffer_steps) is not int or buffer_steps < 1):
            raise ValueError(f"buffer_steps={buffer_steps!r} must be a positive whole number.")
        self.outdir = None if outdir is None else Path(outdir)
        self.buffer_steps = buffer_steps
        self._archive: zipfile.ZipFile | None = None
        self._training = False
        self._steps = self._batch = 0
        self._written: set[str] = set()

    def on_enter_fit(
        self, trainer: TrainerView, stack: ExitStack, train_dataloader: Any, val_dataloader: Any, loop: Any
    ) -> None:
        self._training, self._batch = False, 0
        stack.callback(self._finish)
        if trainer._is_global_zero:
            self._folder(trainer).mkdir(parents=True, exist_ok=True)

    def _folder(self, trainer: TrainerView) -> Path:
        return self.outdir or trainer.model_dir / "act_dumps"

    def on_train_batch_start(self, trainer: TrainerView, model: Module, batch: Any, batch_idx: int) -> None:
        self._training, self._written = True, set()

    def _taps(self, trainer: TrainerView) -> bool:
        return self._training and trainer._is_global_zero

    def _wants(self, name: str) -> bool:
        # An optimizer such as LBFGS runs the batch again.
        return name not in self._written

    def _receive(self, trainer: TrainerView, name: str, tensor: Tensor) -> None:
        if name in self._written:
            return
        self._written.add(name)
        if self._archive is None:
            names = (f"act_dumps_{number}.npz" if number else "act_dumps.npz" for number in itertools.count())
            path = next(itertools.filterfalse(Path.exists, map(self._folder(trainer).joinpath, names)))
            self._archive = zipfile.ZipFile(path, "x")
        # A copy, since a storage that NumPy has seen can no longer be moved to MemoryX.
        dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
        values = tensor.to_dense().to("cpu", dtype, copy=True).numpy()
        key = f"step_{trainer._logging_step}/batch_{self._batch}/{name}.npy"
        with self._archive.open(key, "w", force_zip64=True) as file:
            np.lib.format.write_array(file, values, allow_pickle=False)

    def on_train_batch_end(
        self, trainer: TrainerView, model: Module, outputs: Outputs, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, model, outputs, batch, batch_idx)
        self._training, self._batch = False, self._batch + 1
        if trainer.should_run_optimizer_step:
            self._steps, self._batch = self._steps + 1, 0
            if self._steps == self.buffer_steps:
                self._finish()

    def _finish(self) -> None:
        archive, self._archive, self._steps = self._archive, None, 0
        if archive is not None:
            archive.close()
