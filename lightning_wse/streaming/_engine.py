"""Joins the parts of weight streaming around one model and its optimizers."""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_wse.streaming import _machine, _torch
from lightning_wse.streaming._activations import Activations
from lightning_wse.streaming._advice import Advice, advising
from lightning_wse.streaming._births import adopting_new_parameters
from lightning_wse.streaming._bottleneck import Bottleneck
from lightning_wse.streaming._buffers import Buffers
from lightning_wse.streaming._compiled import eager_beyond, eager_while_copying
from lightning_wse.streaming._copying_mode import CopyingMode
from lightning_wse.streaming._derived import bytes_of_copies
from lightning_wse.streaming._device_cache import DeviceCache
from lightning_wse.streaming._errors import MemoryXError
from lightning_wse.streaming._footprint import Footprint
from lightning_wse.streaming._forward_calls import copying_for_forward_calls
from lightning_wse.streaming._interrupts import Interrupts
from lightning_wse.streaming._link import Link
from lightning_wse.streaming._meter import Meter
from lightning_wse.streaming._norm_taking import NormTaking
from lightning_wse.streaming._optimizer import (
    PiecewiseUpdate,
    adopt_state,
    needed_whole,
    steps_in_pieces,
)
from lightning_wse.streaming._pager import Pager, suits_huge_pages
from lightning_wse.streaming._paging_mode import PagingMode
from lightning_wse.streaming._parameters import Parameters
from lightning_wse.streaming._partial_sums import summing_in_store
from lightning_wse.streaming._pattern import Pattern
from lightning_wse.streaming._placement import Placement, Tier, most_built_in_memory, place
from lightning_wse.streaming._sender import Sender
from lightning_wse.streaming._sizes import MIB
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import Layout, is_dense, is_plain, tensors_in
from lightning_wse.streaming._unstreamed import move_unstreamed
from lightning_wse.streaming.swarmx._groups import Group, Groups
from lightning_wse.streaming.swarmx._replica import Replica

_CPU_BUDGET = 256 * MIB
# Room among the reused buffers for the temporaries of the layer in hand.
_WORKING_SET = 192 * MIB

Result = TypeVar("Result")


def default_budget(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else _CPU_BUDGET


class Engine:
    """A CPU computes on MemoryX's own tensors, and the pager bounds how much of the disk tier is in memory.

    A device with memory of its own computes on copies. ``copy`` takes that path on a CPU too.
    """

    def __init__(
        self,
        device: torch.device,
        *,
        tier: Tier = "auto",
        folder: Path | None = None,
        budget: int | None = None,
        copy: bool = False,
        ranks_on_node: int = 1,
    ) -> None:
        if sys.platform != "linux":
            raise MemoryXError(f"MemoryX relies on Linux's memory mapping, and this is {sys.platform!r}. Run on Linux.")
        self.device = device
        self.copies = copy or device.type != "cpu"
        self.budget = budget or default_budget(device)
        self._tier = tier
        self._ranks_on_node = ranks_on_node
        # A CPU that computes in place can keep to a budget only by leaving the rest on disk.
        self._host_cap = None if self.copies else budget
        self._meter = Meter()

        window = (_CPU_BUDGET if self.copies else self.budget) // 2
        self.store = Store(folder or _machine.default_folder(), suits_huge_pages(window))
        if folder is not None and tier != "host":
            _machine.prepare_folder(folder)
        if tier == "disk":
            self.store.move_to_disk()
        self._pager = Pager(self.store, window, Meter() if self.copies else self._meter)
        self._buffers = Buffers(window + _WORKING_SET)
        self._paging = PagingMode(self.store, self._pager, self._buffers)

        self._link = Link(device, self._pager, self._meter, self.budget // 16) if self.copies else None
        self._parameters = Parameters(self.store, self._pager, self._link, self._meter.trace)
        self._bottleneck = Bottleneck(self.store, self._meter, self.copies)
        self._copying = self._cache = None
        if self._link is not None:
            self._cache = DeviceCache(self.store, self._pager, self._link, self.budget * 3 // 8, self._meter)
            self._sender = sender = Sender(
                self.store, self._link, self._cache, self._parameters, self._meter, self.budget // 16
            )
            self._copying = CopyingMode(self.store, self._link, self._cache, self._parameters, sender)
        self._activations = Activations(self.store, self._pager, self._meter, self.budget // 2, self._link, self._cache)

        self.norms = NormTaking(self.store, self._pager, self._link)

        self._module: torch.nn.Module | None = None
        self._has_run = False
        # A small model is left to torch, since bookkeeping would be a good part of its step. It stops being so for
        # the rest of the run once a profiler or a sparse pattern needs its parameters followed.
        self._is_small = False
        self._optimizers: list[Optimizer] = []
        # The ids of the weights whose optimizers need them whole.
        self._whole: set[int] = set()
        # For the next ``start`` to make room by: the greatest density of each sparse weight, by its id.
        self.densities: dict[int, float] = {}
        # Likewise: the bytes of the copies of weights that a callback is going to make.
        self.coming_copies = 0
        self.replica: Replica | None = None
        self._interrupts = Interrupts()
        self._run = contextlib.ExitStack()

    @property
    def streams(self) -> bool:
        """False where a CPU computes on host memory, and so nothing has to move."""
        return self.copies or self.store.on_disk

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Weights created, copied or converted in this context are born in MemoryX."""
        if self._tier == "auto" and self._module is None and not self.store.on_disk:
            # The model's size is not known yet, so it starts in memory and moves if the weights alone grow large.
            memory = _machine.available_memory() + self.store.used
            spare_disk = None if self._has_run else self.store.folder
            self.store.host_limit = most_built_in_memory(memory, spare_disk, self._host_cap, self._ranks_on_node)
        try:
            with self._paging.watching(), self._paging.births(), adopting_new_parameters(self.store, self._pager):
                yield
        finally:
            self.store.host_limit = None
            self._buffers.clear()
            if self._module is None:
                self._pager.close()
            self._pager.heap.trim()

    @contextlib.contextmanager
    def loading(self, module: torch.nn.Module) -> Iterator[None]:
        """Around code that overwrites the weights. The kernel would copy those in a private mapping into RAM."""
        with self.building():
            self.store.adopt(filter(self.store.is_mapped_elsewhere, module.parameters()), self._pager.copy)
            yield

    def move_buffers(self, module: torch.nn.Module) -> None:
        """Put on the device everything of the module's that is not streamed."""
        move_unstreamed(module, self.device, self.store, copies=self.copies)

    def start(
        self,
        module: torch.nn.Module,
        optimizers: Sequence[Optimizer] = (),
        scaler: torch.amp.GradScaler | None = None,
        groups: Groups | None = None,
    ) -> Placement:
        """Move the model into MemoryX, and stream it until ``stop``. With ``groups``, it is one of several replicas."""
        self.stop()
        parameters = list(module.parameters())
        replica = None
        if groups is not None:
            replica = Replica(groups, module, self.store, self._pager, self._link, self._parameters)
        own = Footprint.of(parameters, optimizers, replica.plan(optimizers) if replica else (), self.densities)
        is_sparse, self.densities = bool(self.densities), {}
        own = dataclasses.replace(own, copies=bytes_of_copies(parameters, self.store) + self.coming_copies)
        placement = place(self.store, self._tier, parameters, own, self._host_cap, groups.node if groups else Group())
        if self._tier == "host" and self._host_cap is not None:
            warnings.warn(
                "device_budget has no effect with memoryx='host' on a CPU, which computes on host memory itself. "
                "Use memoryx='disk' or 'auto' to keep within it.",
                stacklevel=2,
            )
        self._module, self._has_run = module, True
        self._install(module, bool(optimizers), scaler)
        if replica is not None:
            self.replica = replica
            self._run.enter_context(replica.running())
            if self._cache is not None:
                self._cache.before_edit = replica.loans.end
        # An earlier run's gradients are about to be dropped.
        self._parameters.refresh(parameters, gradients=False)
        self._leave_to_torch_if_small(own, is_alone=not (self.streams or is_sparse or replica))
        for optimizer in optimizers:
            self.manage(optimizer)
        if replica is not None:
            self.store.trim(own.total)
        self._pager.heap.trim()
        return placement

    def _install(self, module: torch.nn.Module, trains: bool, scaler: torch.amp.GradScaler | None) -> None:
        """The modes and wrappers of a run. ``stop`` undoes them, from the last to the first."""
        self._run.enter_context(self._interrupts.catching())
        self._run.callback(self.store.shrink)
        self._run.callback(self._buffers.clear)
        self._run.callback(self._pager.close)
        self._run.callback(self._parameters.refresh, ())
        if self.store.on_disk:
            self._run.enter_context(self._paging.watching())
        if self.store.on_disk and not self.copies:
            self._run.enter_context(_torch.replace_backward(self._backward_in_place))
            if trains:
                self._run.enter_context(eager_beyond(self.budget, module))
        if self._link is not None and self._copying is not None:
            if scaler is not None:
                _torch.keep_scale_on_host(scaler)
            self._run.enter_context(eager_while_copying(module))
            self._run.callback(self._link.close)
            self._run.enter_context(self._copying.installed())
            self._run.enter_context(copying_for_forward_calls(self.store, self._copying, self.device))

    def _backward_in_place(self, run: Callable[[Any], Any], outputs: Any, inputs: Any, accumulates: bool) -> Any:
        with summing_in_store(outputs if accumulates else (), self.store, self._pager):
            return run(inputs)

    def _leave_to_torch_if_small(self, footprint: Footprint, *, is_alone: bool) -> None:
        self._is_small = self._tier == "auto" and is_alone and footprint.total <= _CPU_BUDGET
        if self._is_small:
            self._parameters.refresh(())

    def _follow_after_all(self) -> None:
        if self._is_small:
            self._is_small = False
            self.refresh()

    def _bytes_left_to_torch(self) -> int:
        """What MemoryX would hold as well, were the model not small."""
        if not self._is_small or self._module is None:
            return 0
        state = [(each, each.grad) for each in self._module.parameters()], [each.state for each in self._optimizers]
        arrays = (each for each in tensors_in(state) if is_plain(each) and each.dim())
        return sum(each.nbytes for each in arrays if not self.store.holds(each))

    def stop(self) -> None:
        """Undo every hook and end every thread. The tensors stay where they are, and stay usable."""
        self._module, self._optimizers, self._whole, self.replica = None, [], set(), None
        self._meter.trace.follow(None)
        self._bottleneck.restart()
        self.norms.close()
        self._run.close()

    def refresh(self) -> None:
        """Take back the weights and gradients that user code has moved out, and take in new ones."""
        if self._module is None:
            return
        self._interrupts.raise_missed()
        self._is_small &= not _torch.is_profiling()
        if not self._is_small:
            self._parameters.refresh(self._module.parameters())
            self._pager.release_strays()
            self._meter.trace.follow(self._module)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Around a forward or a backward pass."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._meter.trace.computing())
            stack.enter_context(advising(self._advice))
            if self.streams and not torch.is_inference_mode_enabled():
                stack.enter_context(self._activations.saving())
            if self._copying is not None:
                stack.enter_context(self._copying.switched(True))
            yield

    @property
    def _advice(self) -> Advice:
        given = Advice(
            self._prefers_recomputing, tidy=self._pager.heap.check, in_place_of=self._meter.trace.in_place_of
        )
        return given if self._copying is None else given._replace(is_too_large=self._copying.too_large.covers)

    def _prefers_recomputing(self, nbytes: int, is_long: bool) -> bool:
        """A GPU computes activations again faster than it sends them. A CPU does not, so it waits for a need."""
        if nbytes <= self.budget // 2:
            return False
        return self.device.type != "cpu" or is_long or nbytes > self.store.room() // 2

    @contextlib.contextmanager
    def _switched(self, copying: bool, births: bool) -> Iterator[None]:
        with (
            self._paging.births(births),
            self._copying.switched(copying) if self._copying else contextlib.nullcontext(),
        ):
            yield

    def on_host(self, step: Callable[..., Result], *args: Any, births: bool = False, **kwargs: Any) -> Result:
        """Call ``step`` on MemoryX's own tensors. A closure among its arguments still computes as its caller does."""
        copying = self._copying is not None and self._copying.active

        def as_outside(value: Any) -> Any:
            return self._switched(copying, births=False)(value) if callable(value) else value

        args = tuple(map(as_outside, args))
        if "closure" in kwargs:
            kwargs["closure"] = as_outside(kwargs["closure"])
        with self._switched(copying=False, births=births):
            return step(*args, **kwargs)

    def manage(self, optimizer: Optimizer) -> None:
        """Keep the optimizer's state in MemoryX, and make its ``step`` stream, whoever calls it."""
        if self._module is None or any(optimizer is known for known in self._optimizers):
            return
        self._optimizers.append(optimizer)
        self._whole |= needed_whole([optimizer])
        if self.replica is not None:
            self.replica.plan([optimizer])
        self.adopt_state(optimizer)
        original = optimizer.step
        update = self._piecewise_step(optimizer) if steps_in_pieces(optimizer) else self._whole_step(optimizer)

        def step(*args: Any, **kwargs: Any) -> Any:
            if self._is_small and not _torch.is_profiling():
                return original(*args, **kwargs)
            # A GradScaler leaves these on the device, and a fused CPU kernel would read them without a check.
            for name in ("grad_scale", "found_inf"):
                if isinstance(value := getattr(optimizer, name, None), Tensor):
                    setattr(optimizer, name, value.cpu())
            loss = self.on_host(update, *args, births=True, **kwargs)
            self._bottleneck.after_update()
            return loss

        self._run.enter_context(_torch.replace_step(optimizer, step))

    def adopt_state(self, optimizer: Optimizer) -> None:
        if self.replica is not None:
            self.replica.reconcile()  # First, so that only its owner copies each tensor.
        adopt_state(optimizer, optimizer.state, self.store, self._pager)

    def _whole_step(self, optimizer: Optimizer) -> Callable[..., Any]:
        original = optimizer.step

        def step(*args: Any, **kwargs: Any) -> Any:
            loss = original(*args, **kwargs)
            self.refresh()
            adopt_state(optimizer, optimizer.state, self.store, self._pager)
            return loss

        return step

    def _piecewise_step(self, optimizer: Optimizer) -> Callable[..., Any]:
        update = PiecewiseUpdate(optimizer, self.store, self._pager, self._meter.trace)

        @_torch.with_step_hooks
        def step(_: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            with self._paging.births(False):
                update.run() if self.replica is None else self.replica.update(optimizer, update.run)
            return loss

        return lambda *args, **kwargs: step(optimizer, *args, **kwargs)

    def harvests(self, weight: Tensor) -> bool:
        """Whether a sparse weight's gradient and state can be kept for its live entries alone."""
        return self.store.holds(weight) and is_dense(weight) and id(weight) not in self._whole

    def pattern_of(self, weight: Tensor, mask: Tensor) -> Pattern:
        self._follow_after_all()
        return Pattern(weight, mask, self.store, self._pager)

    def take_in(self, tensor: Tensor) -> Tensor:
        self.store.adopt([tensor], self._pager.copy)
        return tensor

    def send(self, tensor: Tensor) -> Tensor:
        """To the device of an engine that copies, outside autograd. It stays there while there is room."""
        assert self._cache is not None
        return Layout.of(tensor).view(self._cache.fetch(self.take_in(tensor), keep=True))

    def receive(self, tensor: Tensor) -> Tensor:
        return self._sender.copy_home(tensor)

    def stats(self) -> dict[str, float]:
        meter, used = self._meter, self.store.used + self.store.disowned + self._bytes_left_to_torch()
        return {
            "memoryx_bytes": used,
            "resident_bytes": meter.resident if self.streams else used,
            "peak_resident_bytes": meter.peak_resident if self.streams else max(self.store.high_water, used),
            "streamed_in_bytes": meter.streamed_in,
            "streamed_out_bytes": meter.streamed_out,
            "stall_seconds": meter.stall_seconds,
        }
