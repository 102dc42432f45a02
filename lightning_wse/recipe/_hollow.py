"""Builds a module without making the weights that it is about to be given."""

import contextlib
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from lightning_wse.streaming import _torch


class Hollowing:
    """Turns parameters to meta as they are registered, so that their initialisation does nothing. Buffers stay real.

    A parameter has no full name until the module is complete, so ``chosen`` counts them in the order of registration,
    which a rehearsal with all of them turned reveals.
    """

    def __init__(self, chosen: Container[int] | None = None) -> None:
        self._chosen = chosen
        self._seen: dict[int, tuple[int, Tensor]] = {}
        self._active = False

    def installed(self) -> contextlib.AbstractContextManager[Any]:
        """Enter this before MemoryX's own hook, which would otherwise copy each parameter in first."""
        return nn.modules.module.register_module_parameter_registration_hook(self._turn)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self._active = True
        try:
            yield
        finally:
            self._active = False

    def _turn(self, module: nn.Module, name: str, parameter: Tensor) -> None:
        if not self._active or type(parameter) is not nn.Parameter or id(parameter) in self._seen:
            return
        number = len(self._seen)
        self._seen[id(parameter)] = number, parameter
        if not parameter.is_meta and (self._chosen is None or number in self._chosen):
            # One that something else already views stays as it is, and is overwritten later.
            with contextlib.suppress(RuntimeError):
                replace_data(parameter, torch.empty_like(parameter, device="meta"))

    def numbers(self, parameters: Iterator[Tensor]) -> set[int]:
        return {self._seen[id(each)][0] for each in parameters if id(each) in self._seen}

    def forget(self) -> None:
        self._seen.clear()


def replace_data(parameter: Tensor, data: Tensor) -> None:
    """Like ``parameter.data = data``, to or from meta. Ties and other references to the parameter stay good."""
    other = nn.Parameter(data, parameter.requires_grad)
    vars(other).update(vars(parameter))
    torch.utils.swap_tensors(parameter, other)


def is_about_meta(error: BaseException | None) -> bool:
    """Whether code failed only because it wanted the values of a meta tensor."""
    if error is None:
        return False
    words = str(error).lower().replace("metadata", "")
    return "meta" in words or isinstance(error, NotImplementedError) or is_about_meta(error.__cause__)


def fitting(module: nn.Module, weights: Mapping[str, Any]) -> Iterator[Tensor]:
    """The module's parameters for which ``weights`` has a value."""
    for name, own in module.state_dict(keep_vars=True).items():
        if type(own) is nn.Parameter and getattr(weights.get(name), "shape", None) == own.shape:
            yield own


def can_be_filled(module: nn.Module, weights: Mapping[str, Any]) -> bool:
    """Whether nothing would be left on the meta device, and no hook on a gradient lost."""
    filled = {id(each) for each in fitting(module, weights) if not any(_torch.gradient_hooks(each))}
    tensors = [*module.parameters(), *module.buffers(), *_loose(module, lambda each: isinstance(each, Tensor))]
    return all(id(each) in filled for each in tensors if each.is_meta)


def has_unsaved_values(module: nn.Module) -> bool:
    """Whether it holds tensors or data that no checkpoint restores."""
    saved = {id(each) for each in module.state_dict(keep_vars=True).values()}
    held = [*module.buffers(), *_loose(module, lambda each: isinstance(each, Dataset) or hasattr(each, "dtype"))]
    return any(id(each) not in saved and not isinstance(each, nn.Module) for each in held)


def _loose(module: nn.Module, wanted: Callable[[Any], bool]) -> Iterator[Any]:
    for part in module.modules():
        for name, value in vars(part).items():
            if name != "_modules":
                items = (
                    value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else [value]
                )
                yield from filter(wanted, items)
