"""Tells of each write before it happens. A loan then ends, so that each rank edits a copy of its own, as under DDP."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from lightning_wse.streaming import _operators, _torch
from lightning_wse.streaming._torch import OpOverload, TorchDispatchMode


class WriteGuard(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, before_write: Callable[[Iterable[Tensor]], None]) -> None:
        super().__init__()
        self._before_write = before_write
        self._lifted = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self, _torch.before_exports(lambda tensor: self._before_write([tensor])):
            yield

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        self._lifted = True
        try:
            yield
        finally:
            self._lifted = False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if types and _torch.has_wrapper(types):
            return NotImplemented
        kwargs = kwargs or {}
        if isinstance(func, OpOverload) and not self._lifted and not _operators.is_blind(func):
            written = [*_operators.declared_writes(func, args, kwargs), *_operators.undeclared_writes(func, args)]
            if written:
                self._before_write(written)
        with _torch.without_function_modes():
            return func(*args, **kwargs)
