"""Lets layers compute with 8-bit copies of their weights."""

import contextlib
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor
from torch.nn import Module

from lightning_wse._checks import check_choice
from lightning_wse.callbacks._base import Callback
from lightning_wse.callbacks._view import TrainerView
from lightning_wse.models._parts import indifferent
from lightning_wse.sparsity._filters import Filter
from lightning_wse.wafer._formats import COMPRESSIONS, Format, compress


class Compression(TypedDict):
    format: Literal["mx8-e3m4", "mx8-e4m3"]
    param_filter: str | list[str]


class WeightCompression(Callback):
    """A layer reads its weights as an 8-bit format would hold them. MemoryX keeps and updates them in full.

    Args:
        compressions: `format` and `param_filter`, or a list of such mappings. The filter is a glob on whole names, or
            several, and the first that matches decides.
    """

    _needs_whole_weights = True

    def __init__(self, compressions: Compression | list[Compression]) -> None:
        self._rules: list[tuple[Filter, Format]] = []
        for entry in compressions if isinstance(compressions, (list, tuple)) else [compressions]:
            if not isinstance(entry, Mapping) or entry.keys() != {"format", "param_filter"}:
                raise ValueError(f"compressions takes mappings with the keys format and param_filter, not {entry!r}.")
            check_choice("compressions: format", entry["format"], COMPRESSIONS)
            self._rules.append((Filter("compressions", entry["param_filter"]), COMPRESSIONS[entry["format"]]))
        self._hooks = contextlib.ExitStack()

    def _formats(self, model: Module) -> dict[Tensor, Format]:
        return {weight: to for chosen, to in reversed(self._rules) for weight in chosen.select(model).values()}

    def _prepare_model(self, model: Module) -> None:
        self._formats(model)

    def setup(self, trainer: TrainerView) -> None:
        self._hooks.close()
        formats = self._formats(trainer.model)
        for module in trainer.model.modules():
            weights = module.named_parameters(recurse=False)
            if own := {name: formats[weight] for name, weight in weights if weight in formats}:
                shadow = _Shadow(own)
                self._hooks.enter_context(module.register_forward_pre_hook(shadow.cast))
                self._hooks.enter_context(module.register_forward_hook(shadow.lift, always_call=True))

    def finalize(self) -> None:
        self._hooks.close()


class _Shadow:
    """An attribute hides the parameter of its name, for as long as the module's forward pass lasts."""

    def __init__(self, formats: dict[str, Format]) -> None:
        self._formats = formats

    @indifferent
    def cast(self, module: Module, _: Any) -> None:
        vars(module).update({name: _Compress.apply(getattr(module, name), to) for name, to in self._formats.items()})

    @indifferent
    def lift(self, module: Module, *_: Any) -> None:
        for name in self._formats:
            vars(module).pop(name, None)


class _Compress(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, element: Format) -> Tensor:
        return compress(weight, element)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
