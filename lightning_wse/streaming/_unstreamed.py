"""The tensors of a module that do not stream: its buffers, and those with no values."""

import torch
from torch import Tensor

from lightning_wse.streaming import _torch
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import is_plain


def move_unstreamed(module: torch.nn.Module, device: torch.device, store: Store, *, copies: bool) -> None:
    _refuse_meta(module)
    streamed = {id(each) for each in module.parameters() if is_plain(each) or torch.nn.parameter.is_lazy(each)}
    streamed |= {id(each.grad) for each in module.parameters() if id(each) in streamed and each.grad is not None}

    def move(tensor: Tensor) -> Tensor:
        if id(tensor) in streamed:
            return tensor
        # Kernels update running statistics without a trace, so a buffer cannot be worked on as a copy.
        return tensor.to(device, copy=copies and store.holds(tensor))

    _torch.apply_to_tensors(module, move)


def names_on_meta(module: torch.nn.Module) -> list[str]:
    return [name for name, tensor in (*module.named_parameters(), *module.named_buffers()) if tensor.is_meta]


def _refuse_meta(module: torch.nn.Module) -> None:
    if names := names_on_meta(module):
        raise ValueError(
            f"{len(names)} tensors, such as {names[0]!r}, are on the meta device and so have no values. Build the "
            "model under `trainer.init_module()` or in `configure_model`: its weights then take no memory either."
        )
