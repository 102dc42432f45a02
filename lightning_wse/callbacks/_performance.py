"""The measured speed of a training segment or a validation, and beside it the projected one."""

import collections
import contextlib
import weakref
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning_utilities import apply_to_collection

from lightning_wse.callbacks._base import Callback
from lightning_wse.callbacks._jobs import job_of
from lightning_wse.callbacks._view import TrainerView
from lightning_wse.callbacks._workloads import Uncountable, is_ours, shapes_of, tensors_of, workload_of
from lightning_wse.loggers._rates import Meter, Metered
from lightning_wse.wafer import _probe
from lightning_wse.wafer._meta import as_meta
from lightning_wse.wafer._projection import project
from lightning_wse.wafer._workload import Workload

# Counting takes a moment. Batches of further shapes are taken to cost as much for each element as the commonest.
_MOST_SHAPES = 8
_PROJECTED = {"system": "system", "num_csx": "num_csx", "samples_per_sec": "samples_per_second"}
_PROJECTED["flops_utilization"] = "flops_utilization"

_counted: "weakref.WeakKeyDictionary[TrainerView, dict[Any, Workload | None]]" = weakref.WeakKeyDictionary()


class Performance(Metered, Callback):  # type: ignore[misc]
    """Work is counted only when a figure is asked for, and so outside the time that is measured."""

    # Counting runs the model's code, which a callback that nobody has asked for does only to our own.
    _is_default = False

    def __init__(self) -> None:
        super().__init__()
        self._batches: dict[Any, Any] = {}

    def _count(self, trainer: Any, batch: Any, steps: int) -> None:
        super()._count(trainer, batch, steps)
        self._meter.shapes[key := shapes_of(batch)] += 1
        if key not in self._batches:
            self._batches[key] = apply_to_collection(batch, torch.Tensor, as_meta, allow_frozen=True)

    def _workload(self, trainer: TrainerView, key: Any, command: str) -> Workload | None:
        if self._is_default and not is_ours(trainer.model):
            return None
        known = _counted.setdefault(trainer, {})
        if (key, command) not in known:
            optimizers = len(getattr(trainer._lightning, "optimizers", ()))
            try:
                known[key, command] = workload_of(trainer.model, self._batches[key], command, optimizers)
            except Uncountable as error:
                known[key, command] = None
                rank_zero_warn(f"{type(self).__name__} cannot count the model's FLOPs: {error}.")
        return known[key, command]

    def _figures(self, trainer: TrainerView) -> dict[str, Any]:
        """None stands for a figure that cannot be had."""
        meter: Meter = self._meter
        command = "fit" if meter is self._training_meter else "validate"
        figures = dict.fromkeys(("flops_per_sec", "flops_utilization", *(f"projected_{name}" for name in _PROJECTED)))
        workloads = {key: self._workload(trainer, key, command) for key, _ in meter.shapes.most_common(_MOST_SHAPES)}
        lightning, (usual_key, usual) = trainer._lightning, next(iter(workloads.items()), (None, None))
        if usual is None or lightning is None:
            return figures
        sizes = collections.Counter(
            {key: sum(map(torch.numel, tensors_of(self._batches[key]))) for key in meter.shapes}
        )
        flops = sum(
            times * (own.flops if (own := workloads.get(key)) else usual.flops * sizes[key] / max(sizes[usual_key], 1))
            for key, times in meter.shapes.items()
        )
        device, ranks = lightning.strategy.root_device, lightning.world_size
        is_half = "16" in lightning.precision or getattr(getattr(trainer, "precision", None), "enabled", False)
        peak = _probe.product_flops(device, torch.bfloat16 if is_half and device.type == "cuda" else torch.float32)
        figures |= {"flops_per_sec": ranks * flops / meter.seconds, "flops_utilization": flops / meter.seconds / peak}
        accumulated = getattr(getattr(trainer, "loop", None), "grad_accum_steps", 1) if command == "fit" else 1
        job = job_of(
            trainer.model,
            usual,
            trainer.all_callbacks,
            command,
            system=getattr(lightning.accelerator, "system", "CS-3"),
            systems=getattr(lightning.accelerator, "num_csx", None) or ranks,
            batch_size=usual.samples * ranks * accumulated,
            steps=trainer.global_step,
        )
        with contextlib.suppress(ValueError):  # A batch that is too small for the systems still runs here.
            projection = project(job)
            figures |= {f"projected_{name}": projection[key] for name, key in _PROJECTED.items()}
        return figures
