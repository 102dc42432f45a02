"""Corrects Lightning's choice of mixed precision for an accelerator that it does not know."""

import torch
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.utilities import rank_zero_warn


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
