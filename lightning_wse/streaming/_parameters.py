"""Keeps a model's weights and gradients in MemoryX."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_wse.streaming import _torch
from lightning_wse.streaming._compact import live_gradient
from lightning_wse.streaming._link import Link
from lightning_wse.streaming._pager import Pager
from lightning_wse.streaming._pattern import patterns
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import Layout, is_plain
from lightning_wse.streaming._trace import Trace


class _Entry(NamedTuple):
    parameter: Tensor
    hooks: list[RemovableHandle]


class Parameters:
    def __init__(self, store: Store, pager: Pager, link: Link | None, trace: Trace) -> None:
        self._trace = trace
        self._store = store
        self._pager = pager
        self._link = link
        self._entries: dict[int, _Entry] = {}
        # The ids of those whose gradients are being averaged, and so may be added to only through autograd's hooks.
        self.in_flight: set[int] = set()
        # The ids of those that a backward pass has reached, until the replicas average their gradients.
        self.reached: set[int] = set()

    def refresh(self, parameters: Iterable[Tensor], gradients: bool = True) -> None:
        """Take in whatever is new, unfrozen or moved out since the last call, and let go of the rest."""
        previous, self._entries = self._entries, {}
        with _torch.unobserved():
            for parameter in parameters:
                self._entries[id(parameter)] = previous.pop(id(parameter), _Entry(parameter, []))
            for entry in previous.values():
                for hook in entry.hooks:
                    hook.remove()
            weights = [entry.parameter for entry in self._entries.values()]
            self._store.adopt(weights, self._pager.copy)
            self._pager.weights = set()
            for parameter, hooks in self._entries.values():
                if self._store.holds(parameter):
                    self._pager.weights.add(parameter.untyped_storage().data_ptr())
                    if gradients:
                        self._keep_gradient(parameter, may_be_shared=True)
                    self._watch(parameter, hooks)

    def take_back(self, tensor: Tensor) -> bool:
        """Adopt ``tensor`` if it is a known parameter that has only now got its values, as a lazy one does."""
        entry = self._entries.get(id(tensor))
        if entry is None or not is_plain(tensor):
            return False
        self._store.adopt([tensor], self._pager.copy)
        self._watch(*entry)
        return True

    def _watch(self, parameter: Tensor, hooks: list[RemovableHandle]) -> None:
        if hooks or not (parameter.requires_grad and parameter.is_leaf):
            return
        hooks.append(parameter.register_post_accumulate_grad_hook(self._after_gradient))
        if self._link is not None:
            hooks.append(parameter.register_hook(functools.partial(self._before_gradient, id(parameter))))

    def _after_gradient(self, parameter: Tensor) -> None:
        self.reached.add(id(parameter))
        with self._trace.span("write-back", parameter):
            self._keep_gradient(parameter)

    def _before_gradient(self, key: int, gradient: Tensor | None) -> None:
        self.reached.add(key)
        # Autograd is about to add to a gradient that a download may still be writing.
        if gradient is not None and self._link is not None:
            self._link.settle()

    def _keep_gradient(self, parameter: Tensor, may_be_shared: bool = False) -> None:
        if parameter in patterns and not (parameter.grad is not None and parameter.grad.requires_grad):
            live_gradient(parameter)
            return
        with _torch.unobserved():
            gradient = parameter.grad if parameter.is_leaf else None
            # One that is part of a graph has to stay the tensor that autograd made.
            if gradient is None or gradient.requires_grad or self._store.holds(gradient) or not is_plain(gradient):
                return
            # A gradient that the user assigned may view a flat buffer, which has to move with it.
            if may_be_shared or gradient.untyped_storage().nbytes() != gradient.nbytes:
                self._store.adopt([gradient], self._pager.copy)
                return
            with torch.inference_mode(False), torch.no_grad():
                home = self._store.empty(Layout.like(gradient))
                self._pager.copy(home, gradient)
                # The same object stays in place, for hooks that hold on to it.
                gradient.data = home

    def is_unwatched(self, tensor: Tensor) -> bool:
        """Whether ``tensor`` is a parameter on whose gradient the user has no hook."""
        entry = None if id(tensor) in self.in_flight else self._entries.get(id(tensor))
        return entry is not None and sum(map(len, _torch.gradient_hooks(tensor))) == len(entry.hooks)

    @contextlib.contextmanager
    def hooks_returning(self, bring_home: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Autograd refuses a replacement gradient that a user's hook has computed on the device."""
        originals = []
        with _torch.without_function_modes():
            for parameter, _ in self._entries.values():
                hooks, _ = _torch.gradient_hooks(parameter)
                if len(hooks) > 1 and self._store.holds(parameter):
                    originals.append((hooks, dict(hooks)))
                    hooks.update({key: functools.partial(_run_hook, hook, bring_home) for key, hook in hooks.items()})
        try:
            yield
        finally:
            for hooks, original in originals:
                hooks.update({key: hook for key, hook in original.items() if key in hooks})


def _run_hook(
    hook: Callable[[Tensor | None], Tensor | None], bring_home: Callable[[Tensor], Tensor], gradient: Tensor | None
) -> Tensor | None:
    # The gradient of a weight used in tiles is put together on the heap, from where nothing would send it.
    gradient = None if gradient is None else bring_home(gradient)
    result = hook(gradient)
    return gradient if result is None else bring_home(result)
