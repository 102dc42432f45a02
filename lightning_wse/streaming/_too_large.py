"""Operations on a tensor that does not fit in the device's budget for weights."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_wse.streaming import _torch
from lightning_wse.streaming._sender import Sender
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import map_tensors

# These pick or rearrange elements without arithmetic, so only what is finally used has to travel.
_SELECTIONS = frozenset(
    """__getitem__ select narrow split chunk unbind index_select t T mT transpose permute view reshape flatten
    unflatten squeeze unsqueeze contiguous""".split()  # noqa: SIM905
)
_EDITS = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"})


def is_in_place(name: str) -> bool:
    return name in _EDITS or (name.endswith("_") and not name.endswith("__"))


class TooLarge:
    def __init__(self, store: Store, sender: Sender, budget: int) -> None:
        self._store = store
        self._sender = sender
        self._budget = budget

    def covers(self, tensor: Any) -> bool:
        with _torch.without_function_modes():
            return isinstance(tensor, Tensor) and self._store.holds(tensor) and tensor.nbytes > self._budget

    def runs_on_host(self, name: str, args: tuple[Any, ...]) -> bool:
        if name == "embedding":
            return True
        return (is_in_place(name) or name in _SELECTIONS) and bool(args) and self.covers(args[0])

    def product_in_tiles(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """A linear layer, a few output features at a time. None for any other operation."""
        if len(args) < 2 or self.covers(args[0]) or not self.covers(args[1]) or args[1].dim() != 2:
            return None
        inputs, weight, bias = args[0], args[1], None
        if name == "linear":
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
        elif name in ("matmul", "__matmul__", "mm") and not kwargs:
            with _torch.outside_transforms():
                weight = weight.t()
        else:
            return None
        if not weight.is_contiguous():
            return None
        inputs, bias = map_tensors(self._on_device, (inputs, bias))
        height = max(1, self._budget // 2 // (weight.shape[1] * weight.itemsize))
        with _torch.outside_transforms():  # Inside ``torch.func``, a view is a wrapper with no memory to send.
            tiles = weight.split(height)
        biases = [None] * len(tiles) if bias is None else bias.split(height)
        pairs = zip(tiles, biases, strict=True)
        return torch.cat([functional.linear(inputs, self._sender.send(tile), part) for tile, part in pairs], dim=-1)

    def _on_device(self, tensor: Tensor) -> Tensor:
        return self._sender.send(tensor) if self._store.holds(tensor) else tensor


def run_on_host(store: Store, device: torch.device, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run ``func`` where MemoryX is, and send back whatever it newly made."""
    args, kwargs = map_tensors(Tensor.cpu, (args, kwargs))
    return map_tensors(lambda tensor: tensor if store.holds(tensor) else tensor.to(device), func(*args, **kwargs))
