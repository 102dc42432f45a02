"""Adapts the streaming engine to Lightning's loop."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy, StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.optim import Optimizer

from lightning_wse._checks import check_choice
from lightning_wse.plugin._accelerator import report_through
from lightning_wse.plugin._checkpoints import Checkpoints
from lightning_wse.plugin._lightning import EmptyInit
from lightning_wse.plugin._precision import precision_for
from lightning_wse.plugin._resume import ExactResume
from lightning_wse.plugin._summary import summarize
from lightning_wse.plugin._support import Support
from lightning_wse.streaming._engine import Engine
from lightning_wse.streaming._sizes import parse_size
from lightning_wse.streaming._tensors import Layout
from lightning_wse.streaming._torch import uncompiled
from lightning_wse.streaming._unstreamed import names_on_meta


def copied_bytes(callbacks: Iterable[Any], model: torch.nn.Module) -> int:
    """What callbacks such as WeightEMA keep in MemoryX."""
    return sum(each._copied_bytes(model) for each in callbacks if hasattr(each, "_copied_bytes"))


class WSEStrategy(Support, ExactResume, Checkpoints):
    """Keeps weights, gradients and optimizer state in MemoryX, and streams them through the device.

    Args:
        memoryx: Where the state lives. "auto" is host memory if the state fits there, and otherwise disk.
        memoryx_dir: The folder for the disk tier's scratch files. By default, the system's temporary folder.
        device_budget: The most that stays resident of weights, gradients, optimizer state and saved activations,
            in bytes or as a size such as "2GiB". By default 256 MiB on a CPU, and half the free memory of a GPU.
        transfer: "copy" makes a CPU compute on copies of the weights, as a GPU always does. It is for testing.
        exclude_frozen_parameters: Leave out of checkpoints the weights that this run does not train.
        process_group_backend: How several ranks talk. By default "nccl" on GPUs and "gloo" on CPUs.
        timeout: How long a rank waits for the others.
    """

    strategy_name = "wse"

    def __init__(
        self,
        *,
        memoryx: Literal["auto", "host", "disk"] = "auto",
        memoryx_dir: str | os.PathLike | None = None,
        device_budget: int | str | None = None,
        transfer: Literal["auto", "copy"] = "auto",
        exclude_frozen_parameters: bool = False,
        process_group_backend: Literal["gloo", "nccl"] | None = None,
        timeout: timedelta = timedelta(minutes=30),
    ) -> None:
        super().__init__()
        check_choice("memoryx", memoryx, ("auto", "host", "disk"))
        check_choice("transfer", transfer, ("auto", "copy"))
        if process_group_backend is not None:
            check_choice("process_group_backend", process_group_backend, ("gloo", "nccl"))
        if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
            raise ValueError(f"timeout={timeout!r} is not a length of time. Use one such as timedelta(minutes=30).")
        if not isinstance(exclude_frozen_parameters, bool):
            raise ValueError(f"exclude_frozen_parameters={exclude_frozen_parameters!r} is not True or False.")
        self._exclude_frozen = exclude_frozen_parameters
        self._backend = process_group_backend
        self._timeout = timeout
        self._tier = memoryx
        self._folder = None if memoryx_dir is None else Path(memoryx_dir).expanduser().resolve()
        self._budget = None if device_budget is None else parse_size(device_budget, "device_budget")
        self._copy = transfer == "copy"
        self._started_engine: Engine | None = None
        self._averages = True  # Whether backward passes average their gradients over the ranks.
        self._buffers_due = False
        self._reverts_layers = False

    def set_world_ranks(self) -> None:
        """Lightning calls this once it has handed over the Trainer's devices and plugins."""
        assert self.accelerator is not None
        super().set_world_ranks()
        if self.root_device.type not in ("cpu", "cuda"):
            raise MisconfigurationException(
                f"WSEStrategy computes on a CPU or a CUDA GPU, not on {self.root_device.type!r}. Set accelerator='cpu'."
            )
        if self._backend == "nccl" and self.root_device.type != "cuda":
            raise MisconfigurationException("process_group_backend='nccl' needs GPUs. On CPUs, leave it out.")
        self.accelerator = report_through(self.accelerator, self._stats)
        self.precision_plugin = precision_for(self.root_device, self.precision_plugin)

    @property
    def _engine(self) -> Engine:
        if self._started_engine is None:
            self._started_engine = Engine(
                self.root_device,
                tier=self._tier,
                folder=self._folder,
                budget=self._budget,
                copy=self._copy,
                ranks_on_node=max(self.num_processes, 1),
            )
        return self._started_engine

    def _share_memoryx(self, earlier: "WSEStrategy") -> None:
        """Use the MemoryX of a strategy whose run has ended, unless this one asks for another kind."""
        settings = [(each._tier, each._folder, each._budget, each._copy, each.root_device) for each in (self, earlier)]
        if settings[0] == settings[1]:
            self._started_engine = earlier._engine

    def _take_in(self, tensor: Tensor) -> Tensor:
        """A copy of ``tensor`` in MemoryX, made without a second one in memory."""
        with self._engine.building():
            own = self._engine.store.empty(Layout.like(tensor))
            return own.copy_(tensor)

    def _stats(self) -> dict[str, float]:
        return self._engine.stats()

    def setup_environment(self) -> None:
        super().setup_environment()
        # Making the engine checks the folder, before any data is prepared.
        self._engine.stop()

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with EmptyInit(enabled=bool(empty_init)), self.precision_plugin.tensor_init_context(), self._engine.building():
            yield

    def setup(self, trainer: "pl.Trainer") -> None:
        assert self.accelerator is not None
        assert self.model is not None
        self.accelerator.setup(trainer)
        fitting = trainer.state.fn == TrainerFn.FITTING
        with self._engine.building():
            if fitting and self._layer_sync is not None and self.is_distributed:
                self._reverts_layers, self.model = True, self._layer_sync.apply(self.model)
            self.model = self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        if fitting:
            # Some optimizers make all their state at once, in the constructor.
            with self._engine.building():
                self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        self._engine.coming_copies = fitting * copied_bytes(trainer.callbacks, self.model)  # type: ignore[attr-defined]
        placement = self._engine.start(self.model, self.optimizers if fitting else (), trainer.scaler, self._groups)
        self._buffers_due = fitting
        rank_zero_info(summarize(self._engine, placement, self.accelerator, self.world_size))

    def model_to_device(self) -> None:
        assert self.model is not None
        self._engine.move_buffers(self.model)

    def training_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._step(super().training_step, args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._step(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._step(super().test_step, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().predict_step, args, kwargs)

    def _step(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self.lightning_module is not None
        self._engine.refresh()
        if self._engine.replica is not None:
            # When DDP does it: before the first step of a fit, and before any step that follows an averaged one.
            if self._buffers_due:
                self._engine.replica.broadcast_buffers()
            trainer = self.lightning_module.trainer
            self._buffers_due = trainer.training and self._averages and self.lightning_module.automatic_optimization
        with self._engine.computing():
            return step(*args, **kwargs)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        previous, self._averages = self._averages, False
        try:
            yield
        finally:
            self._averages = previous

    @uncompiled  # Under manual optimization, a compiled training_step calls it.
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        """Lightning's own, except that the hooks around the pass see MemoryX's tensors as they are."""
        assert self.lightning_module is not None
        self.pre_backward(closure_loss)
        closure_loss = self.precision_plugin.pre_backward(closure_loss, self.lightning_module)
        replica = self._engine.replica if self._averages else None
        with replica.averaging() if replica else contextlib.nullcontext(), self._engine.computing():
            self.precision_plugin.backward(closure_loss, self.lightning_module, optimizer, *args, **kwargs)
        closure_loss = self.precision_plugin.post_backward(closure_loss, self.lightning_module)
        self.post_backward(closure_loss)
        return closure_loss

    @uncompiled
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: torch.nn.Module | None = None, **kwargs: Any
    ) -> Any:
        self._engine.manage(optimizer)
        return self._engine.on_host(super().optimizer_step, optimizer=optimizer, closure=closure, model=model, **kwargs)

    def teardown(self) -> None:
        try:
            if self._started_engine is not None:
                self._started_engine.stop()
            if self._reverts_layers:
                assert self._layer_sync is not None
                assert self.model is not None
                self._reverts_layers, self.model = False, self._layer_sync.revert(self.model)
        finally:
            # Lightning's attempt to move a meta model would bury the error that refused it.
            if self.lightning_module is None or not names_on_meta(self.lightning_module):
                super().teardown()

    def __getstate__(self) -> dict[str, Any]:
        # Mappings and threads belong to this process. A copy starts an engine of its own.
        return {**super().__getstate__(), "_started_engine": None}


def engine_of(strategy: object) -> Engine | None:
    return strategy._engine if isinstance(strategy, WSEStrategy) else None


# Lightning accepts a compiled module only under its own strategies.
SingleDeviceStrategy.register(WSEStrategy)
StrategyRegistry.register("wse", WSEStrategy, description="Weight streaming from host memory or disk", override=True)
