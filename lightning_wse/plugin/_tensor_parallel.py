"""Splits the native decoder's layers between ranks, with checkpoints that any other strategy can read."""

import functools
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from lightning_wse._checks import check_counts, wrong_version
from lightning_wse.models._tensor_plan import tensor_plan
from lightning_wse.plugin._checkpoint_fit import check_fit
from lightning_wse.plugin._checkpoint_io import checkpoint_io_for
from lightning_wse.plugin._lightning.phases import random_states, restore_random_states
from lightning_wse.plugin._patching import swapped
from lightning_wse.streaming._optimizer import parameters_of
from lightning_wse.streaming._shards import is_split, local, split_like, whole
from lightning_wse.streaming._tensors import map_tensors

KEY = "wse_tensor_parallel"
VERSION = 1


class TensorParallelStrategy(ModelParallelStrategy):
    """Each group of ranks shares the attention heads and the feed-forward width of a decoder. It does not stream.

    Args:
        tensor_parallel_size: The ranks in a group. The groups are data-parallel replicas.
        process_group_backend: How the ranks talk. By default "nccl" on GPUs and "gloo" on CPUs.
        timeout: How long a rank waits for the others.
    """

    def __init__(
        self,
        tensor_parallel_size: int = 2,
        *,
        process_group_backend: Literal["gloo", "nccl"] | None = None,
        timeout: timedelta = timedelta(minutes=30),
    ) -> None:
        check_counts(2, tensor_parallel_size=tensor_parallel_size)
        super().__init__(1, tensor_parallel_size, False, process_group_backend, timeout)
        self.tensor_parallel_size = tensor_parallel_size
        self._loaded_path: str | Path = "the checkpoint"
        self._random: Mapping[str, Any] | None = None

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def set_world_ranks(self) -> None:
        """Lightning calls this once it has handed over the Trainer's devices and plugins."""
        super().set_world_ranks()
        ranks = self.num_nodes * self.num_processes
        self._data_parallel_size, rest = divmod(ranks, self.tensor_parallel_size)
        if rest:
            raise ValueError(
                f"tensor_parallel_size is {self.tensor_parallel_size}, and the run has {ranks} "
                f"device{'s' * (ranks > 1)}. Give it a multiple of that size."
            )
        self.checkpoint_io = checkpoint_io_for(self.checkpoint_io)

    def setup(self, trainer: "pl.Trainer") -> None:
        module = trainer.lightning_module
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if getattr(callback, "_needs_whole_weights", False):
                raise ValueError(f"tensor_parallel_size: {type(callback).__name__} needs whole weights. Leave one out.")
        if trainer.scaler is not None:
            raise ValueError("tensor_parallel_size: a loss scaler cannot take split gradients. Use bf16-mixed.")
        if not any(map(is_split, module.parameters())):
            self._split(module)
        # Lightning insists on that hook, as the place to do what has just been done.
        with swapped(module, configure_model=lambda: None):
            super().setup(trainer)

    def _split(self, module: torch.nn.Module) -> None:
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        plan = tensor_plan(module, self.tensor_parallel_size)
        for notice in plan.notices:
            rank_zero_warn(f"tensor_parallel_size: {notice}.")
        for tensor in (*module.parameters(), *module.buffers()):
            # One at a time, since only its part of the model need fit on a device.
            dist.broadcast(sent := tensor.detach().to(self.root_device), src=0)
            tensor.detach().copy_(sent)
        for layer, side in plan.layers.items():
            frozen = [name for name, each in layer.named_parameters() if not each.requires_grad]
            style = ColwiseParallel() if side == "outputs" else RowwiseParallel()
            parallelize_module(layer, self.device_mesh["tensor_parallel"], style, src_data_rank=None)
            for name in frozen:
                layer.get_parameter(name).requires_grad_(False)

    def setup_optimizers(self, trainer: "pl.Trainer") -> None:
        if trainer.gradient_clip_val:
            raise ValueError(
                "gradient_clip_val cannot take the norm of split and whole gradients together. "
                "Use the max_grad_norm of an optimizer config instead."
            )
        super().setup_optimizers(trainer)
        self._step_one_by_one()

    def _step_one_by_one(self) -> None:
        """The kernels over lists, which are the default on a GPU, refuse a mixture of split and whole tensors."""
        for group in (group for each in self.optimizers for group in each.param_groups if "foreach" in group):
            group["foreach"] = False

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        def averaged() -> Any:
            loss, replicas = closure(), self.device_mesh["data_parallel"]
            for parameter in parameters_of(optimizer) if replicas.size() > 1 else ():
                if parameter.grad is not None:
                    dist.all_reduce(local(parameter.grad).div_(replicas.size()), group=replicas.get_group())
            return loss

        return super().optimizer_step(optimizer, averaged, model, **kwargs)

    def _gathered(self, tensor: Tensor) -> Tensor:
        """Only the rank that writes keeps it, and not on its device."""
        if not is_split(tensor):
            return tensor
        gathered: Tensor = whole(tensor)
        return gathered.cpu() if self.is_global_zero else gathered.to("meta")

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return Strategy.lightning_module_state_dict(self)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return Strategy.optimizer_state(self, optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        assert self.lightning_module is not None
        ranks: list[Any] = [None] * self.world_size
        dist.all_gather_object(ranks, random_states(self.lightning_module.trainer))
        entries = {**map_tensors(self._gathered, checkpoint), KEY: {"version": VERSION, "random": ranks}}
        Strategy.save_checkpoint(self, entries, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        self._loaded_path = checkpoint_path
        checkpoint = Strategy.load_checkpoint(self, checkpoint_path, weights_only)
        entry = checkpoint.get(KEY, {"version": VERSION, "random": []})
        if entry.get("version") != VERSION:
            raise ValueError(wrong_version(f"The entry {KEY!r} of {checkpoint_path}", entry.get("version"), VERSION))
        self._random = entry["random"][self.global_rank] if len(entry["random"]) == self.world_size else None
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        own = self.lightning_module.state_dict()
        weights = {name: split_like(own.get(name), each) for name, each in checkpoint["state_dict"].items()}
        check_fit(self.lightning_module, weights, self._loaded_path, strict)
        self.lightning_module.load_state_dict(weights, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(saved)
            for parameter, state in optimizer.state.items():
                state.update(map_tensors(functools.partial(_own_part, parameter), state))
        self._step_one_by_one()

    def on_train_start(self) -> None:
        states, self._random = self._random, None
        if states is not None and self.lightning_module is not None:
            restore_random_states(self.lightning_module.trainer, states)


def _own_part(parameter: Tensor, tensor: Tensor) -> Tensor:
    """A copy, so that nothing stays in the mapped file."""
    part: Tensor = split_like(parameter, tensor)
    return tensor.clone() if part is tensor else part
