"""Sends each weight to MemoryX as it is created, so that a model never has to fit in memory."""

import contextlib
import os
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_wse.streaming._pager import Pager
from lightning_wse.streaming._store import Store

_SERIAL_LOADING = "HF_DEACTIVATE_ASYNC_LOAD"


@contextlib.contextmanager
def adopting_new_parameters(store: Store, pager: Pager) -> Iterator[None]:
    """The model's own initialisation then runs as written, so a seed gives the values that it gives in a plain run."""
    owner = os.getpid()

    def adopt(module: torch.nn.Module, name: str, parameter: Tensor) -> None:
        # A forked worker shares the scratch files but not their bookkeeping.
        if os.getpid() == owner:
            store.adopt([parameter], pager.copy, loading=True)

    with torch.nn.modules.module.register_module_parameter_registration_hook(adopt), _serial_loading():
        yield


@contextlib.contextmanager
def _serial_loading() -> Iterator[None]:
    """transformers' loader threads would convert the whole checkpoint before the first weight is registered."""
    if _SERIAL_LOADING in os.environ:
        yield
        return
    os.environ[_SERIAL_LOADING] = "1"
    try:
        yield
    finally:
        os.environ.pop(_SERIAL_LOADING, None)
