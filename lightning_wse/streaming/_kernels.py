"""Hands torch's matrix products to a function of ours, just before their kernels.

A dispatch mode would cost every other operation a call into Python too, which is a fifth of a small model's step.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_wse.streaming import _torch

aten = torch.ops.aten

_ATTENTION = {
    getattr(aten, f"_scaled_dot_product_{kernel}{suffix}"): places
    for kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
    for suffix, places in (("", (0, 1, 2)), ("_backward", (0, 1, 2, 3)))
}
# The arguments that each multiplies.
PLACES: dict[Any, tuple[int, ...]] = {
    **dict.fromkeys((aten.mm, aten.bmm, aten.mv, aten._grouped_mm, aten.convolution), (0, 1)),
    **dict.fromkeys((aten.addmm, aten.baddbmm, aten.addbmm, aten.addmv), (1, 2)),
    aten.convolution_backward: (0, 1, 2),
    **_ATTENTION,
}


def is_attention(operation: Any) -> bool:
    """One of the fused kernels, forward or backward."""
    return operation in _ATTENTION


class Call(NamedTuple):
    operation: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    out: Tensor | None
    # Takes other arguments, and goes on to the handlers further out, and then to the kernel.
    run: Callable[[Sequence[Any]], Any]

    @property
    def places(self) -> tuple[int, ...]:
        return PLACES[self.operation]

    @property
    def operands(self) -> list[Tensor]:
        return [self.args[at] for at in self.places]

    @property
    def is_attention(self) -> bool:
        return is_attention(self.operation)

    def deliver(self, result: Any) -> Any:
        """For a result that may not have come from ``run``."""
        return result if self.out is None or result is self.out else self.out.resize_(result.shape).copy_(result)


Handler = Callable[[Call], Any]

# With the thread that asked for each.
_handlers: list[tuple[Handler, int]] = []
_busy: set[int] = set()


@contextlib.contextmanager
def handling(handler: Handler) -> Iterator[None]:
    """For this thread's products, and those of autograd's threads."""
    _register()
    entry = handler, threading.get_ident()
    if entry in _handlers:
        yield
        return
    _handlers.append(entry)
    try:
        yield
    finally:
        _handlers.remove(entry)


def is_handling() -> bool:
    return bool(_handlers)


@functools.cache
def _register() -> object:
    """For good, since changing torch's tables is not safe while another thread may be multiplying."""
    writing = [each.out for each in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)]
    return _torch.intercept([*(each.default for each in PLACES), *writing], _kernel)


def _kernel(operation: Any, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    thread = threading.get_ident()
    own = [handler for handler, owner in _handlers if owner == thread or _torch.running_node() is not None]
    if not own or thread in _busy or not all(_is_usual(args[at]) for at in PLACES[operation]):
        return proceed(*args, **kwargs)
    options = {name: value for name, value in kwargs.items() if name != "out"}

    def run(depth: int, given: Sequence[Any]) -> Any:
        if not depth:
            return proceed(*given, **kwargs)
        return own[depth - 1](Call(operation, given, options, kwargs.get("out"), functools.partial(run, depth - 1)))

    _busy.add(thread)
    try:
        with _torch.unobserved():
            return run(len(own), args)
    finally:
        _busy.remove(thread)


def _is_usual(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)
