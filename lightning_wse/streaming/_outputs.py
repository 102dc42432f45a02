"""Makes an operation write its result straight into the store, where a copy on the heap would break the budget."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_wse.streaming import _operators, _torch
from lightning_wse.streaming._pager import Pager
from lightning_wse.streaming._sizes import KIB, MIB
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import Layout, is_plain, tensors_in
from lightning_wse.streaming._torch import OpOverload

aten = torch.ops.aten

_UNFILLED = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
_FILLS = {aten.zeros: 0, aten.zeros_like: 0, aten.new_zeros: 0, aten.ones: 1, aten.ones_like: 1}
_FILLS_GIVEN = {aten.full, aten.full_like}
_FROM_SHAPE = {aten.empty, aten.empty_strided, aten.zeros, aten.ones, aten.full, aten.rand, aten.randn}
# Autograd starts the gradient of an indexed or restrided weight with one of these.
_NEW = {aten.new_empty, aten.new_empty_strided, aten.new_zeros}
# Smaller copies wait to be adopted, which leaves buffers and temporaries on the heap.
_SMALLEST_BIRTH = 64 * KIB


def is_oversize(nbytes: int, pager: Pager) -> bool:
    return nbytes > max(pager.capacity_bytes, MIB)


class Outputs:
    def __init__(self, store: Store, pager: Pager) -> None:
        self.births = False
        self._store = store
        self._pager = pager

    def produce(
        self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], stored: Sequence[Tensor], always: bool
    ) -> Tensor | None:
        """The operation's result in the store, or None, with nothing run, if it belongs on the heap."""
        if not (always or self._belongs_in_store(func, args, kwargs, stored)):
            return None
        layout = _result_layout(func, args, kwargs)
        if layout is None:
            return None
        kind = func.overloadpacket
        result = self._store.empty(layout)
        if kind in _UNFILLED:
            return result
        with self._pager.holding([] if kind in _operators.SHAPED_LIKE | _NEW else stored, [result]):
            if kind in _FILLS or kind in _FILLS_GIVEN:
                return result.fill_(_FILLS[kind] if kind in _FILLS else args[1])
            return _operators.run_into(result, func, args, kwargs)

    def _belongs_in_store(
        self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], stored: Sequence[Tensor]
    ) -> bool:
        kind = func.overloadpacket
        if _operators.written_arguments(func):
            return False
        if func is aten.mm.default:
            nbytes = args[0].shape[0] * args[1].shape[-1] * args[0].itemsize
        elif kind in _NEW:
            nbytes = math.prod(args[1]) * args[0].itemsize
        elif kind in _FROM_SHAPE and self.births:
            nbytes = math.prod(args[0]) * (kwargs.get("dtype") or torch.get_default_dtype()).itemsize
            if kind in (aten.rand, aten.randn) and _operators.writing_twin(func) is None:
                return False
        elif not stored:
            return False
        elif func in _operators.COPIES or kind in _operators.SHAPED_LIKE:
            nbytes = args[0].nbytes
            if self.births and nbytes >= _SMALLEST_BIRTH:
                return True
        elif func is aten.cat.default:
            nbytes = sum(tensor.nbytes for tensor in stored)
        elif torch.Tag.pointwise in func.tags and _operators.writing_twin(func) is not None:
            nbytes = max(tensor.nbytes for tensor in stored)
        else:
            return False
        return is_oversize(nbytes, self._pager)


def _result_layout(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Layout | None:
    """Found by a run on the meta device. None unless the result is an ordinary CPU tensor."""
    if not all(tensor.is_cpu and is_plain(tensor) for tensor in tensors_in((args, kwargs))):
        return None
    if torch.device(kwargs.get("device") or "cpu").type != "cpu" or kwargs.get("pin_memory"):
        return None

    def on_meta(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [on_meta(item) for item in value]
        # Scalars stay as they are, because type promotion treats a wrapped number specially.
        if isinstance(value, Tensor) and value.dim():
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        return value

    options = {key: on_meta(value) for key, value in kwargs.items()}
    if any(argument.name == "device" for argument in _torch.arguments(func)):
        options["device"] = torch.device("meta")
    try:
        result = func(*on_meta(args), **options)
    except (RuntimeError, NotImplementedError):
        return None  # The real kernel gives the better message, or has no meta form.
    usable = result.layout is torch.strided and not result.is_quantized and result.numel()
    return Layout.of(result) if usable else None
