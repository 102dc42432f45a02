"""Tells which module an operation belongs to, in the backward pass too."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

from torch import nn

from lightning_wse.streaming import _torch

Label = TypeVar("Label")

_MOST_NODES = 2**20


class Whereabouts(Generic[Label]):
    def __init__(self) -> None:
        self._stack: list[Label] = []
        self._of_node: OrderedDict[int, Label] = OrderedDict()

    @contextlib.contextmanager
    def watching(self, labels: Mapping[nn.Module, Label]) -> Iterator[None]:
        """The hooks are global, so that the model can be copied and pickled meanwhile."""

        def enter(module: nn.Module, _: Any) -> None:
            if module in labels:
                self._stack.append(labels[module])

        def leave(module: nn.Module, *_: Any) -> None:
            if module in labels:
                self._stack.pop()

        hooks = nn.modules.module
        with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave, always_call=True):
            yield

    def now(self, default: Label) -> Label:
        """Call it from below autograd, for each operation whose backward will ask too."""
        if self._stack:
            self._of_node.setdefault(_torch.newest_node(), self._stack[-1])
            if len(self._of_node) > _MOST_NODES:
                self._of_node.popitem(last=False)
            return self._stack[-1]
        node = _torch.running_node()
        return default if node is None else self._of_node.get(node, default)
