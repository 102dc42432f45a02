"""Callbacks that every trainer runs."""

from collections import OrderedDict

from torch.utils.hooks import RemovableHandle

from lightning_wse.callbacks._base import Callback

registered: OrderedDict[int, Callback] = OrderedDict()


def register_global_callback(callback: Callback) -> RemovableHandle:
    """Adds ``callback`` to every trainer, until the handle's `remove` is called or its `with` block ends."""
    if not isinstance(callback, Callback):
        raise TypeError(f"register_global_callback takes a lightning_wse.callbacks.Callback, not {callback!r}.")
    handle = RemovableHandle(registered)
    registered[handle.id] = callback
    return handle
