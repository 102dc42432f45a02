"""Evaluates a model whose weights are spread over the ranks, as under FSDP or tensor parallelism."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from lightning_wse.plugin._patching import swapped


def within_forward(root: nn.Module, model: nn.Module, work: Callable[[], None]) -> None:
    """Runs ``work`` in place of the forward pass of each module from ``root`` down to ``model``.

    Sharded weights are gathered by the hooks around a forward pass, and those may be on any of these modules.
    """
    if root is model:
        rest = work
    else:
        child = next(each for each in root.children() if any(inner is model for inner in each.modules()))

        def rest() -> None:
            within_forward(child, model, work)

    inner = root.module if isinstance(root, FullyShardedDataParallel) else root
    own = inner.forward

    def instead(*_: Any, **__: Any) -> None:
        with swapped(inner, forward=own):
            rest()

    with swapped(inner, forward=instead), torch.no_grad():
        root()
