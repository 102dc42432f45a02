"""Sends weights to the device for a forward pass that starts outside a step, as in a callback that samples text."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from lightning_wse.streaming import _torch
from lightning_wse.streaming._copying_mode import CopyingMode
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import tensors_in


def copying_for_forward_calls(
    store: Store, mode: CopyingMode, device: torch.device
) -> contextlib.AbstractContextManager[None]:
    """Wraps every module's call, because a hook on the model itself would be copied and pickled with it."""

    def run(module: Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if mode.active or not any(store.holds(parameter) for parameter in module.parameters()):
            return call(*args, **kwargs)
        # Outside a step the weights say that they are on the host, so callers such as ``generate`` work there.
        from_host = device.type != "cpu" and {each.is_cpu for each in tensors_in((args, kwargs))} == {True}
        if from_host:
            args, kwargs = _torch.tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        with mode.switched(True):
            result = call(*args, **kwargs)
        return _torch.tree_map_only(Tensor, Tensor.cpu, result) if from_host else result

    return _torch.replace_module_call(run)
