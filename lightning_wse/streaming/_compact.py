"""The gradient of a sparse weight: to the user a tensor of its true shape, and in MemoryX only the live values."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from lightning_wse.streaming import _operators, _torch
from lightning_wse.streaming._pattern import Pattern, patterns
from lightning_wse.streaming._tensors import map_tensors, tensors_in

aten = torch.ops.aten

# With scalars as their other arguments, these leave a zero a zero, or are not changed by one.
_ON_VALUES = {
    *(aten.mul_, aten.div_, aten.zero_, aten.neg_, aten.nan_to_num_),
    *(aten._foreach_mul_, aten._foreach_div_, aten._foreach_zero_, aten._amp_foreach_non_finite_check_and_unscale_),
}


@dataclasses.dataclass
class _Content:
    pattern: Pattern
    tensor: Tensor
    is_dense: bool = False


class Compact(_torch.Wrapper):
    """An operation that is not known here gets a dense copy. One that may edit it makes the content dense for good."""

    _content: _Content

    @classmethod
    def of(cls, pattern: Pattern, values: Tensor) -> "Compact":
        return cls._holding(_Content(pattern, pattern.keep(values)))

    @classmethod
    def _holding(cls, content: _Content) -> "Compact":
        layout = content.pattern.layout
        own = cls.shaped(layout.shape, layout.stride, content.tensor.dtype)
        own._content = content
        return own

    def _dense(self, *, for_good: bool = False) -> Tensor:
        content = self._content
        if content.is_dense:
            return content.tensor
        with _torch.without_function_modes():
            dense = content.pattern.expand(content.tensor, kept=for_good)
        if for_good:
            content.tensor, content.is_dense = dense, True
        return dense

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if func in (aten.detach.default, aten.alias.default):
            return cls._holding(first._content)
        with _torch.without_function_modes():
            if _needs_only_values(func, args, kwargs):
                result = func(*map_tensors(stored, args), **kwargs)
                if func is aten.add.Tensor:  # Autograd's sum over the uses of a weight.
                    return cls.of(first._content.pattern, result)
            else:
                edited = {id(each) for each in _operators.declared_writes(func, args, kwargs)}
                edited |= {id(first)} if func.is_view else set()

                def dense(each: Tensor) -> Tensor:
                    return each._dense(for_good=id(each) in edited) if isinstance(each, Compact) else each

                result = func(*map_tensors(dense, args), **map_tensors(dense, kwargs))
        return first if isinstance(first, Compact) and result is first._content.tensor else result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """torch's own would swap the wrapper's memory, of which there is none."""
        pattern = self._content.pattern
        self._content = compacted(value, pattern)._content

    def numpy(self, *, force: bool = False) -> Any:
        return self._dense(for_good=True).numpy(force=force)

    def tolist(self) -> Any:
        return self._dense().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._dense().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._dense().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._dense())


def _needs_only_values(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    operation, first, rest = func.overloadpacket, args[0], args[1:]
    if func in (aten.add.Tensor, aten.add_.Tensor):
        contents = [each._content for each in args[:2] if isinstance(each, Compact) and not each._content.is_dense]
        return len(contents) == 2 and contents[0].pattern is contents[1].pattern
    if kwargs.keys() - {"dtype"} or any(each.numel() != 1 for each in tensors_in(rest)):
        return False
    if func is aten.clamp_.default:
        low, high = (*rest, None)[:2]
        return bool((low or 0) <= 0 <= (high or 0))
    if operation in (aten.linalg_vector_norm, aten._foreach_norm):
        return (
            len(rest) <= 1
            and all(order > 0 for order in rest)
            and all(stored(each).numel() for each in tensors_in(first))
        )
    return operation in _ON_VALUES


def stored(tensor: Tensor) -> Tensor:
    """What holds the values: all that a norm needs."""
    return tensor._content.tensor if isinstance(tensor, Compact) else tensor


def as_plain(tensor: Tensor) -> Tensor:
    """For a checkpoint."""
    if not isinstance(tensor, Compact) or tensor._content.is_dense:
        return stored(tensor)
    return tensor._content.pattern.expand(stored(tensor), kept=True)


def compacted(gradient: Tensor, pattern: Pattern) -> Compact:
    if isinstance(gradient, Compact) and gradient._content.pattern is pattern and not gradient._content.is_dense:
        return gradient
    with _torch.without_function_modes(), torch.no_grad():
        dense = gradient._dense() if isinstance(gradient, Compact) else gradient.to_dense()
        return Compact.of(pattern, pattern.gather(dense))


def live_gradient(weight: Tensor) -> Tensor | None:
    """Of a weight that has a pattern. Whatever its gradient has become is made compact again."""
    if weight.grad is not None and (own := compacted(weight.grad, patterns[weight])) is not weight.grad:
        weight.grad = own
    return None if weight.grad is None else stored(weight.grad)
