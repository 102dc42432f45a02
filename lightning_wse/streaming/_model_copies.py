"""Puts a copy of the model in MemoryX, even one that is made before the model itself has moved in."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_wse.streaming._derived import remember
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import Layout, address_of, is_plain


class ModelCopies(TorchFunctionMode):
    """Clones of the model's weights are born in the store, and stay there when their module is sent to ``device``."""

    def __init__(self, store: Store, model: torch.nn.Module, device: torch.device) -> None:
        super().__init__()
        self._store = store
        self._device = device
        self._weights = {address_of(weight) for weight in model.parameters() if is_plain(weight)}

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.clone, torch.clone) and args and self._is_weight(args[0]):
            if kwargs.get("memory_format") in (None, torch.preserve_format):
                clone = self._store.empty(Layout.like(args[0])).copy_(args[0])
                remember(clone)
                return clone
        elif func is Tensor.to and len(args) > 1 and self._is_moving_a_module(args[0], args[1]):
            return func(args[0], args[0].device, *args[2:], **kwargs)
        return func(*args, **kwargs)

    def _is_weight(self, tensor: Tensor) -> bool:
        return is_plain(tensor) and (address_of(tensor) in self._weights or self._store.holds(tensor))

    def _is_moving_a_module(self, tensor: Tensor, target: Any) -> bool:
        to_device = isinstance(target, torch.device) and target.type == self._device.type
        return to_device and isinstance(tensor, torch.nn.Parameter) and self._store.holds(tensor)
