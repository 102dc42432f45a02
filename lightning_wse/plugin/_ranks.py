"""The part of the strategy that starts one process for each device, and lets them talk."""

import abc
import contextlib
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning_utilities.core.rank_zero import rank_zero_only as utilities_rank_zero_only
from torch import Tensor

from lightning_wse.plugin._launcher import Launcher
from lightning_wse.plugin._lightning import init_dist_connection, reduce_across_ranks
from lightning_wse.streaming._engine import Engine
from lightning_wse.streaming.swarmx._groups import Groups

Value = TypeVar("Value")


class Ranks(ParallelStrategy):
    """With one device it starts nothing and ignores any cluster, as a plain run does.

    It is not a ``DDPStrategy``, to which Lightning gives a distributed sampler even on one device.
    """

    num_nodes = 1
    _backend: str | None = None
    _timeout = timedelta(minutes=30)

    @property
    @abc.abstractmethod
    def _engine(self) -> Engine: ...

    @property
    def num_processes(self) -> int:
        return len(self.parallel_devices or ())

    @property
    def is_distributed(self) -> bool:
        return self.num_nodes * self.num_processes > 1

    @property
    def global_rank(self) -> int:
        return super().global_rank if self.is_distributed else 0

    @property
    def local_rank(self) -> int:
        return super().local_rank if self.is_distributed else 0

    @property
    def node_rank(self) -> int:
        return super().node_rank if self.is_distributed else 0

    @property
    def world_size(self) -> int:
        return super().world_size if self.is_distributed else 1

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[self.local_rank] if self.parallel_devices else torch.device("cpu")

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.num_nodes * self.num_processes, "rank": self.global_rank}

    def set_world_ranks(self) -> None:
        if self.is_distributed:
            assert self.cluster_environment is not None
            self.cluster_environment.set_global_rank(self.node_rank * self.num_processes + self.local_rank)
            self.cluster_environment.set_world_size(self.num_nodes * self.num_processes)
            rank_zero_only.rank = utilities_rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]

    def _configure_launcher(self) -> None:
        if self.is_distributed:
            assert self.cluster_environment is not None
            self._launcher = Launcher(self.cluster_environment, self.num_processes, self.num_nodes)

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.is_distributed:
            assert self.cluster_environment is not None
            reset_seed()
            Ranks.set_world_ranks(self)
            if self._backend and dist.is_initialized() and self._backend not in dist.get_backend_config():
                raise ValueError(
                    f"process_group_backend={self._backend!r} was asked for, but this process has already joined a "
                    f"group on {dist.get_backend_config()!r}. Leave the argument out, or use one backend throughout."
                )
            backend = self._backend or dist.get_default_backend_for_device(self.root_device)
            device = self.root_device if backend == "nccl" else None
            init_dist_connection(self.cluster_environment, backend, timeout=self._timeout, device_id=device)
            assert isinstance(self.launcher, Launcher)
            self.launcher.connect(self.node_rank, self._timeout)

    @property
    def _groups(self) -> Groups | None:
        return self.launcher.groups if isinstance(self.launcher, Launcher) else None

    def _keeping_ranks_alive(self) -> contextlib.AbstractContextManager[None]:
        """Around work that must finish even after a failure. A launcher kills every rank once one has exited."""
        health = self.launcher.health if isinstance(self.launcher, Launcher) else None
        return contextlib.nullcontext() if health is None else health.busy()

    @property
    def _connected(self) -> bool:
        return self.is_distributed and dist.is_initialized()

    def barrier(self, name: str | None = None) -> None:
        if self._connected:
            dist.barrier()

    def broadcast(self, obj: Value, src: int = 0) -> Value:
        box = [obj]
        if self._connected:
            dist.broadcast_object_list(box, src)
        return box[0]

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        reduces = self._connected and isinstance(tensor, Tensor)
        return reduce_across_ranks(tensor, group, reduce_op) if reduces else tensor

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return super().all_gather(tensor, group, sync_grads) if self._connected else tensor

    def _gather(self, value: Value) -> list[Value]:
        """Every rank's ``value``, on every rank."""
        values = [value] * self.world_size
        if self._connected:
            dist.all_gather_object(values, value)
        return values
