"""Fits Lightning's own precisions to the device that computes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.utilities import rank_zero_warn

from lightning_wse.plugin._patching import mixed
from lightning_wse.wafer._products import is_slow, widening

# The precisions under which Lightning converts the weights themselves.
TRUE_PRECISIONS = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}


def precision_for(device: torch.device, plugin: Precision) -> Precision:
    """Lightning autocasts for CUDA under any accelerator but the string "cpu", which on a CPU casts nothing."""
    if type(plugin) is not MixedPrecision or device.type != "cpu" or plugin.device == "cpu":
        return plugin
    if plugin.precision == "16-mixed":
        rank_zero_warn(
            "On a CPU, precision='16-mixed' means 'bf16-mixed', as in a plain run. For float16 with loss scaling, "
            "pass plugins=MixedPrecision('16-mixed', 'cpu') instead."
        )
    return MixedPrecision("bf16-mixed", "cpu")


class _Widened(Precision):
    @contextlib.contextmanager
    def forward_context(self) -> Iterator[None]:
        with super().forward_context(), widening():
            yield

    def backward(self, *args: Any, **kwargs: Any) -> None:
        with widening():
            super().backward(*args, **kwargs)


def widen_if_slow(device: torch.device, plugin: Precision) -> None:
    """Keeps Lightning's own 16-bit precisions as they are, but for the kernels of their products."""
    dtype = torch.bfloat16 if plugin.precision.startswith("bf16") else torch.float16
    kind: Any = type(plugin)
    if kind in (MixedPrecision, HalfPrecision) and is_slow(device, dtype):
        plugin.__class__ = mixed(_Widened, kind)
