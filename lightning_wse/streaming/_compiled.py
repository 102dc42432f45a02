"""Decides whether code made by ``torch.compile`` can run while the model streams."""

import contextlib
import warnings

import torch

from lightning_wse.streaming import _torch
from lightning_wse.streaming._footprint import Footprint
from lightning_wse.streaming._sizes import format_size


def eager_while_copying(model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    if any(map(_torch.is_compiled, model.modules())):
        warnings.warn("torch.compile has no effect while weights are copied to the device.", stacklevel=2)
    return torch.compiler.set_stance("force_eager")


def eager_beyond(budget: int, model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    """A compiled graph hands over its activations and gradients only when it ends, so none can leave meanwhile."""
    for name, module in model.named_modules(prefix=type(model).__name__):
        if _torch.is_compiled(module) and (size := Footprint.of(module.parameters(), ()).weights) > budget:
            warnings.warn(
                f"torch.compile has no effect in this fit. {name} is compiled as a whole and has {format_size(size)} "
                f"of weights, so its graph would not keep to the device_budget of {format_size(budget)}. Compile each "
                "of its blocks instead, or raise the budget.",
                stacklevel=2,
            )
            return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()
