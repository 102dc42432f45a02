"""Sends weights to the device for a forward pass that starts outside a step, as in a callback that samples text."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from lightning_wse.streaming._copying_mode import CopyingMode
from lightning_wse.streaming._store import Store


@contextlib.contextmanager
def copying_for_forward_calls(store: Store, mode: CopyingMode) -> Iterator[None]:
    """Uses torch's global hooks, because a hook on the model itself would be copied and pickled with it."""
    outermost: list[Module] = []
    depth = 0

    with contextlib.ExitStack() as scope:

        def before(module: Module, inputs: Any) -> None:
            nonlocal depth
            if not mode.active and any(store.holds(parameter) for parameter in module.parameters()):
                outermost[:] = [module]
                scope.enter_context(mode.switched(True))
            if outermost and module is outermost[0]:
                depth += 1

        def after(module: Module, inputs: Any, output: Any) -> None:
            nonlocal depth
            if outermost and module is outermost[0]:
                depth -= 1
                if not depth:
                    outermost.clear()
                    scope.close()

        with register_module_forward_pre_hook(before), register_module_forward_hook(after, always_call=True):
            yield
