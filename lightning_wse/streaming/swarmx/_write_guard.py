"""Ends a tensor's loan just before anything writes it, so that each rank edits a copy of its own, as under DDP."""

import contextlib
from collections.abc import Iterator
from typing import Any

from lightning_wse.streaming import _operators, _torch
from lightning_wse.streaming._tensors import tensors_in
from lightning_wse.streaming._torch import OpOverload, TorchDispatchMode
from lightning_wse.streaming.swarmx._loans import Loans


class WriteGuard(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, loans: Loans) -> None:
        super().__init__()
        self._loans = loans
        self._lifted = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self, _torch.before_exports(lambda tensor: self._loans.end([tensor])):
            yield

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        self._lifted = True
        try:
            yield
        finally:
            self._lifted = False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, OpOverload) and not self._lifted and not _operators.is_blind(func):
            for index, name in _operators.written_arguments(func):
                self._loans.end(tensors_in(args[index] if index < len(args) else kwargs.get(name)))
            # These write without saying so in their schemas.
            if func.namespace == "c10d":
                self._loans.end(tensors_in(args))
            elif "batch_norm" in func.__name__ and "backward" not in func.__name__:
                self._loans.end(tensors_in(args[3:5]))
        with _torch.without_function_modes():
            return func(*args, **kwargs)
