"""What computes, shared by every Trainer of a process."""

import contextlib
import dataclasses
import gc
import logging
import os
import weakref
from collections.abc import Iterator
from typing import Any, Literal

import lightning.pytorch as pl
import torch

from lightning_wse._checks import check_choice, check_counts
from lightning_wse.plugin._accelerator import WSEAccelerator
from lightning_wse.plugin._strategy import WSEStrategy

# What the Model Zoo loop does itself, or has no use for.
LIGHTNING_SETTINGS = {
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}

_live: "weakref.WeakSet[Backend]" = weakref.WeakSet()


@dataclasses.dataclass(frozen=True)
class ClusterConfig:
    """A Cerebras cluster. `num_csx` is for projections, and caps the GPUs that train. The rest has no effect here."""

    num_csx: int = 1
    max_wgt_servers: int | None = None
    num_workers_per_csx: int | None = None
    max_act_per_csx: int | None = None
    mgmt_address: str | None = None
    mgmt_namespace: str | None = None
    credentials_path: str | None = None
    mount_dirs: list[str] | None = None
    python_paths: list[str] | None = None
    job_labels: list[str] | None = None
    job_priority: Literal["p1", "p2", "p3"] | None = None
    job_time_sec: int | None = None
    disable_version_check: bool | None = None

    def __post_init__(self) -> None:
        check_counts(1, num_csx=self.num_csx)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The `backend` section of a Model Zoo file, and `WSEStrategy`'s choice of MemoryX."""

    backend_type: Literal["CSX", "CPU", "GPU"]
    cluster_config: ClusterConfig = dataclasses.field(default_factory=ClusterConfig)
    compile_dir: str | None = None
    compile_only: bool = False
    validate_only: bool = False
    enable_distributed: bool = False
    main_process_id: int = 0
    dist_backend: Literal["nccl", "gloo"] | None = None
    init_method: str | None = None
    sync_batchnorm: bool = False
    memoryx: Literal["auto", "host", "disk"] | None = None
    memoryx_dir: str | None = None
    device_budget: int | str | None = None

    def __post_init__(self) -> None:
        check_choice("backend_type", self.backend_type, ("CSX", "CPU", "GPU"))
        if self._memoryx and self.backend_type != "CSX":
            raise ValueError(f"{', '.join(self._memoryx)}: only the CSX backend streams, not {self.backend_type}.")

    @property
    def _memoryx(self) -> dict[str, Any]:
        names = ("memoryx", "memoryx_dir", "device_budget")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @property
    def checks_only(self) -> bool:
        return self.compile_only or self.validate_only

    def lightning(self) -> dict[str, Any]:
        """The `trainer` section of the native recipe that means the same."""
        section: dict[str, Any] = {"strategy": "auto", "accelerator": "cpu", "devices": 1}
        options = {"process_group_backend": self.dist_backend} if self.dist_backend else {}
        if self.backend_type == "CSX":
            section["strategy"] = {"class_path": "lightning_wse.WSEStrategy", "init_args": self._memoryx | options}
            systems = {
                "class_path": "lightning_wse.WSEAccelerator",
                "init_args": {"num_csx": self.cluster_config.num_csx},
            }
            section["accelerator"] = systems if self.cluster_config.num_csx > 1 else "wse"
            section["devices"] = max(min(self.cluster_config.num_csx, torch.cuda.device_count()), 1)
        elif self.backend_type == "GPU":
            section["accelerator"] = "cuda"
            if self.enable_distributed:
                # An expert that gets no token gets no gradient.
                options["find_unused_parameters"] = True  # type: ignore[assignment]
                section["strategy"] = {"class_path": "lightning.pytorch.strategies.DDPStrategy", "dict_kwargs": options}
                section["devices"] = "auto"
        return section | ({"sync_batchnorm": True} if self.sync_batchnorm else {}) | LIGHTNING_SETTINGS

    def notices(self) -> list[str]:
        """The settings that were given and have no effect."""
        cluster = dataclasses.asdict(self.cluster_config)
        found = [f"cluster_config.{name}" for name, value in cluster.items() if value is not None and name != "num_csx"]
        found += ["cluster_config.num_csx"] * (cluster["num_csx"] > 1 and self.backend_type != "CSX")
        found += [name for name in ("compile_dir", "main_process_id", "init_method") if getattr(self, name)]
        if self.enable_distributed and self.backend_type != "GPU":
            found.append("enable_distributed")
        return [f"backend.{name}" for name in found]


class Backend:
    """Made by `backend`. It holds the MemoryX in which its Trainers' models live."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._streaming: WSEStrategy | None = None
        # Making one checks the settings and the hardware.
        self._lightning()

    @property
    def backend_type(self) -> str:
        return self._settings.backend_type

    @property
    def is_csx(self) -> bool:
        return self.backend_type == "CSX"

    @property
    def cluster_config(self) -> ClusterConfig:
        return self._settings.cluster_config

    def _lightning(self, **options: Any) -> pl.Trainer:
        section = self._settings.lightning() | options
        if isinstance(spec := section["strategy"], dict):
            kind = WSEStrategy if self.is_csx else pl.strategies.DDPStrategy
            section["strategy"] = kind(**spec.get("init_args", {}), **spec.get("dict_kwargs", {}))
        if isinstance(spec := section["accelerator"], dict):
            section["accelerator"] = WSEAccelerator(**spec["init_args"])
        with _without_banner():
            trainer = pl.Trainer(**section)
        if isinstance(trainer.strategy, WSEStrategy):
            # The first strategy never runs, so it keeps no model alive.
            self._streaming = self._streaming or trainer.strategy
            trainer.strategy._share_memoryx(self._streaming)
        return trainer


def backend(
    backend_type: str, cluster_config: ClusterConfig | dict[str, Any] | None = None, **settings: Any
) -> Backend:
    """The process's backend, to pass to each Trainer. While it is in use, asking again gives the same one.

    Args:
        backend_type: "CSX" streams the weights, on this machine. "CPU" and "GPU" are Lightning's ordinary strategies.
        cluster_config: The cluster being modelled, or its arguments.
        settings: The other keys of a Model Zoo file's `backend` and, for "CSX", `memoryx`, `memoryx_dir` and
            `device_budget`, as `WSEStrategy` takes them.
    """
    if isinstance(cluster_config, dict):
        cluster_config = ClusterConfig(**cluster_config)
    known = [field.name for field in dataclasses.fields(Settings)]
    if unknown := sorted(settings.keys() - known):
        raise TypeError(f"backend has no setting {unknown[0]!r}. It takes {', '.join(known)}.")
    if settings.get("memoryx_dir") is not None:
        settings["memoryx_dir"] = os.fspath(settings["memoryx_dir"])
    wanted = Settings(str(backend_type).upper(), cluster_config or ClusterConfig(), **settings)  # type: ignore[arg-type]
    if any(each._settings != wanted for each in _live):
        # A Trainer that is out of reach may still be waiting for the collector.
        gc.collect()
    for live in _live:
        if live._settings == wanted:
            return live
        differences = [name for name, value in vars(wanted).items() if getattr(live._settings, name) != value]
        raise RuntimeError(
            f"A {live.backend_type} backend is already in use, with another {', '.join(differences)}. A process has "
            "one backend at a time. To share it, make it once with `shared = backend(...)` and pass "
            "`Trainer(backend=shared, ...)` to every Trainer. To change it, first delete it and its Trainers."
        )
    made = Backend(wanted)
    _live.add(made)
    return made


@contextlib.contextmanager
def _without_banner() -> Iterator[None]:
    """Lightning lists the hardware for each of its Trainers, and each call of ours makes one."""
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
