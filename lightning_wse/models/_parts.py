"""Runs a computation on part of a sequence at a time, or a second time in place of saving its activations."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_wse.streaming._advice import advice

# Longer sequences pass through a feed-forward network this many positions at a time.
LONG = 8192
_PROFILER = "lightning.pytorch.profilers.pytorch"

_Hook = TypeVar("_Hook")
_Result = TypeVar("_Result")


def indifferent(hook: _Hook) -> _Hook:
    """Declare that a forward hook does not mind being shown parts, or the same call twice."""
    vars(hook)["is_indifferent"] = True
    return hook


def forward_hooks(module: nn.Module) -> list[Any]:
    """But for the labels of Lightning's profiler, which is there to see the run as it is."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return [each for each in hooks if getattr(getattr(each, "func", None), "__module__", None) != _PROFILER]


def is_observed(*modules: nn.Module | None) -> bool:
    """Whether somebody looks at these modules' calls, and so expects each once and whole."""
    inner = (each for module in modules if module is not None for each in module.modules())
    return any(not getattr(hook, "is_indifferent", False) for each in inner for hook in forward_hooks(each))


def recomputed(function: Callable[..., _Result], *args: Tensor) -> _Result:
    """Only ``args`` are saved for backward, which gives the gradients that it would have given anyway."""
    if not torch.is_grad_enabled():
        return function(*args)

    def tidily(*args: Tensor) -> _Result:
        if args[0].is_cpu and not torch.compiler.is_compiling():
            advice().tidy()
        return function(*args)

    result: _Result = checkpoint(tidily, *args, use_reentrant=False)
    return result
