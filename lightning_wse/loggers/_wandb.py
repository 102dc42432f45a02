"""Weights & Biases, with Model Zoo's arguments."""

import importlib.util
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from lightning.pytorch import loggers
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from lightning_wse.loggers._base import Logger
from lightning_wse.loggers._histogram import values_and_bins

_RUN_FOLDER = re.compile(r"(?:offline-)?run-(\d{8}_\d{6})-(.+)")
_RESUME = ("auto", "allow", "must", "never")
# wandb has one open run in a process. If one of these loggers opened it: its id, and the last logger to take it up.
_holders: "dict[str, WandbLogger]" = {}


class WandbLogger(Logger, loggers.WandbLogger):
    """Charts everything against `global_step`. Later phases and reruns continue the run in `model_dir/wandb`.

    Args:
        project: The project that the run belongs to.
        group: A name that related runs share.
        run_id: The run to create or continue, in place of the newest one in `model_dir/wandb`.
        run_name: The run's display name.
        job_type: The kind of run, within its group.
        tags: Labels for the run.
        entity: The user or team that owns the project.
        resume: As in `wandb.init`. "never" starts a new run even if `model_dir` holds one.
    """

    def __init__(
        self,
        project: str | None = None,
        group: str | None = None,
        run_id: str | None = None,
        run_name: str | None = None,
        job_type: str | None = None,
        tags: list[str] | None = None,
        entity: str | None = None,
        resume: Literal["auto", "allow", "must", "never"] = "auto",
    ) -> None:
        if resume not in _RESUME:
            raise ValueError(f"resume={resume!r} is not one of {', '.join(_RESUME)}.")
        if importlib.util.find_spec("wandb") is None:
            raise ModuleNotFoundError("WandbLogger needs wandb. Install it with: pip install 'lightning-wse[wandb]'")
        self._options: dict[str, Any] = {"project": project, "group": group, "name": run_name, "job_type": job_type}
        self._options |= {"tags": tags, "entity": entity}
        self._run_id, self._resume = run_id, resume
        self._folder: Path | None = None
        self._run: Any = None
        self._early_hparams: list[Any] = []
        loggers.WandbLogger.__init__(self, id=run_id, **self._options)

    def __getstate__(self) -> dict[str, Any]:
        """Lightning's would start a run here, before the folder is known."""
        return {**vars(self), "_experiment": None, "_run": None}

    @property
    def experiment(self) -> Any:
        """Lightning asks for it before any hook has named the folder, and accepts that there is none."""
        import wandb

        if self._folder is None:
            raise AttributeError("WandbLogger has no run until a trainer starts.")
        if (self._run is None or self._run is not wandb.run) and getattr(rank_zero_only, "rank", 0) == 0:
            self._start(self._folder)
        return super().experiment

    def _start(self, folder: Path) -> None:
        import wandb

        folder.mkdir(parents=True, exist_ok=True)
        runs = [found.groups() for each in folder.glob("wandb/*") if (found := _RUN_FOLDER.fullmatch(each.name))]
        run_id = self._run_id or (max(runs)[1] if runs and self._resume != "never" else None)
        resume = "allow" if self._resume == "auto" else self._resume
        # The user's own run goes on, and so does the last phase's. That of another model_dir does not.
        ours = wandb.run is None or _holders.pop(wandb.run.id, None) is not None
        if ours and wandb.run is not None and wandb.run.id != run_id:
            wandb.run.finish()
        self._run = wandb.run or wandb.init(dir=str(folder), id=run_id, resume=resume, **self._options)
        if ours:
            _holders[self._run.id] = self
        self._run.define_metric("global_step")
        self._run.define_metric("*", step_metric="global_step", step_sync=True)
        self._run_id, self._resume = self._run.id, "allow"
        loggers.WandbLogger.__init__(self, save_dir=folder, experiment=self._run, **self._options)

    @property
    def save_dir(self) -> str | None:
        return None if self._folder is None else str(self._folder)

    def pre_setup(self, trainer: Any) -> None:
        self._folder = Path(trainer.model_dir)
        while self._early_hparams:
            self.log_hyperparams(self._early_hparams.pop(0))

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        if self._folder is None:
            self._early_hparams.append(params)
        else:
            loggers.WandbLogger.log_hyperparams(self, params)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._folder = self._folder or Path.cwd()
        values = {tag: _loggable(value) for tag, value in metrics.items()}
        self.experiment.log(values if step is None else {**values, "global_step": step})

    def finalize(self, status: str | None = None) -> None:
        """Lightning's call, with a status, ends only one of the trainer's runs."""
        if status is None and self._run is not None:
            run, self._run = self._run, None
            if _holders.get(run.id) is self:
                del _holders[run.id]
                run.finish()


def _loggable(value: Any) -> Any:
    import wandb

    if not isinstance(value, Tensor):
        return value
    if value.numel() == 1:
        return value.to_dense().item()
    return wandb.Histogram(np_histogram=np.histogram(*values_and_bins(value, 64)))
