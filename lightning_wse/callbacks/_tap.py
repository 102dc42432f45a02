"""Names the outputs of a model's modules, and their gradients, and hands them over as they are computed."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_wse.callbacks._base import Callback, Outputs
from lightning_wse.callbacks._view import TrainerView
from lightning_wse.models._dtypes import widened
from lightning_wse.models._parts import indifferent

GRADIENT = ".grad"


def named_tensors(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    """Each tensor in nested lists and mappings, with the keys that lead to it."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from named_tensors(item, (*path, str(key)))


class Tap:
    """One batch's hooks on a model."""

    def __init__(self, model: Module, wants: Callable[[str], bool], receive: Callable[[str, Tensor], None]) -> None:
        self.names: list[str] = []
        # Activation checkpointing runs modules again during the backward pass.
        self.paused = False
        self._wants = wants
        self._receive = receive
        self._calls: collections.Counter[str] = collections.Counter()
        self._scale: Tensor | None = None
        self._hooks = contextlib.ExitStack()
        for name, module in model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                hook = functools.partial(self._after_module, name)
                is_wanted = wants(name) or wants(name + GRADIENT)
                self._hooks.enter_context(module.register_forward_hook(hook if is_wanted else indifferent(hook)))

    def _after_module(self, name: str, module: Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or self.paused:
            return
        self._calls[name] += 1
        if self._calls[name] > 1:
            name = f"{name}@{self._calls[name]}"
        for index, (path, tensor) in enumerate(named_tensors(output)):
            self._take(f"{name}:{'.'.join(path)}" if index else name, tensor)

    def _take(self, name: str, tensor: Tensor) -> None:
        self.names.append(name)
        if self._wants(name):
            self._receive(name, tensor.detach())
        if tensor.requires_grad:
            self.names.append(name + GRADIENT)
            if self._wants(name + GRADIENT):
                self._hooks.enter_context(tensor.register_hook(functools.partial(self._gradient, name + GRADIENT)))

    def _gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            gradient = gradient.detach()
            if self._scale is not None:
                gradient = widened(gradient) / self._scale
            self._receive(name, gradient)

    def relative_to(self, loss: Any) -> None:
        """Give the gradients of this loss, whatever loss scaling and accumulation multiply it by."""

        def note(gradient: Tensor) -> None:
            self._scale = gradient.detach().reshape(())

        if isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1:
            self._hooks.enter_context(loss.register_hook(note))

    def close(self) -> None:
        self._hooks.close()


class Tapping(Callback):
    """Has hooks on the model only during the batches that it asks for."""

    _tap: Tap | None = None

    def _taps(self, trainer: TrainerView) -> bool:
        """Whether to look at the batch that is starting."""
        raise NotImplementedError

    def _wants(self, name: str) -> bool:
        raise NotImplementedError

    def _receive(self, trainer: TrainerView, name: str, tensor: Tensor) -> None:
        """The model may still edit ``tensor`` in place."""

    def _seen(self, trainer: TrainerView, names: list[str]) -> None:
        """Called with all of a batch's names, perhaps twice."""

    def _after_batch(self, trainer: TrainerView) -> None: ...

    def on_before_forward(self, trainer: TrainerView, model: Module, batch: Any, args: list, kwargs: dict) -> None:
        self._untap()
        if self._taps(trainer):
            self._tap = Tap(model, self._wants, functools.partial(self._receive, trainer))

    def on_before_backward(self, trainer: TrainerView, model: Module, outputs: Outputs) -> None:
        if self._tap is not None:
            self._tap.paused = True
            self._tap.relative_to(outputs.get("loss"))

    def on_after_backward(self, trainer: TrainerView, model: Module, outputs: Outputs) -> None:
        if self._tap is not None:
            self._tap.paused = False

    def on_before_optimizer_step(self, trainer: TrainerView, model: Module, optimizer: Optimizer) -> None:
        # So that an error comes before any weight changes. With several optimizers, more modules may yet run.
        if self._tap is not None and len(getattr(trainer._lightning, "optimizers", ())) <= 1:
            self._seen(trainer, self._tap.names)

    def on_train_batch_end(
        self, trainer: TrainerView, model: Module, outputs: Outputs, batch: Any, batch_idx: int
    ) -> None:
        if (tap := self._tap) is not None:
            self._untap()
            self._seen(trainer, tap.names)
            self._after_batch(trainer)

    on_validate_batch_end = on_train_batch_end

    def on_train_exception(self, trainer: TrainerView, exception: BaseException) -> None:
        self._untap()

    on_validate_exception = on_train_exception

    def _untap(self) -> None:
        if self._tap is not None:
            self._tap.close()
            self._tap = None
