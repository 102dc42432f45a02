"""Names each layer's share of a step in the trace of torch's profiler. Nothing is hooked while that is off."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.profiler import record_function

from lightning_wse.streaming import _torch
from lightning_wse.streaming._layers import layers_in
from lightning_wse.streaming._tensors import tensors_in

Work = Literal["read", "forward", "backward", "write-back", "update"]

_NOTHING = contextlib.nullcontext()


class _Open(threading.local):
    def __init__(self) -> None:
        # Each span's layer, its record, and the newest autograd node when it began.
        self.spans: list[tuple[str, record_function, int]] = []


class Trace:
    def __init__(self) -> None:
        self._layers: dict[nn.Module, str] = {}
        self._of_weight: dict[int, str] = {}
        self._open = _Open()

    def follow(self, module: nn.Module | None) -> None:
        """Call it between passes."""
        self._layers, self._of_weight = {}, {}
        if module is not None and _torch.is_profiling():
            self._layers = {layer: name for name, layer in layers_in(module)}
            for layer, name in reversed(self._layers.items()):
                self._of_weight |= dict.fromkeys(map(id, layer.parameters()), name)

    def layer_of(self, weight: Tensor | None) -> str | None:
        return self._of_weight.get(id(weight))

    def span(self, work: Work, weight: Tensor | None = None) -> contextlib.AbstractContextManager[Any]:
        """For the layer of ``weight``, or else for the one in hand."""
        if not self._layers:
            return _NOTHING
        in_hand = self._open.spans[-1][0] if self._open.spans else "between layers"
        return self._spanning(work, self.layer_of(weight) or in_hand)

    @contextlib.contextmanager
    def _spanning(self, work: Work, layer: str) -> Iterator[None]:
        self._begin(work, layer)
        try:
            yield
        finally:
            self._end()

    def _begin(self, work: Work, layer: str, *_: Any) -> None:
        with _torch.unobserved():
            record = record_function(f"[wse] {work}: {layer}")
            record.__enter__()
        self._open.spans.append((layer, record, _torch.newest_node()))

    def _end(self, *_: Any) -> None:
        with _torch.unobserved():
            self._open.spans.pop()[1].__exit__(None, None, None)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """The hooks are global, so that the model can be copied and pickled meanwhile."""
        if not self._layers or self._open.spans:
            yield
            return
        hooks = nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(self._enter),
            hooks.register_module_forward_hook(self._leave, always_call=True),
        ):
            try:
                yield
            finally:
                while self._open.spans:  # A backward pass that fails leaves its span open.
                    self._end()

    def in_place_of(self, layer: nn.Module, work: Callable[[], Any]) -> Any:
        output = None
        self._enter(layer, None)
        try:
            output = work()
        finally:
            self._leave(layer, None, output)
        return output

    def _enter(self, module: nn.Module, _: Any) -> None:
        if not torch.compiler.is_compiling() and module in self._layers:
            self._begin("forward", self._layers[module])

    def _leave(self, module: nn.Module, _: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or module not in self._layers:
            return
        layer, _, since = self._open.spans[-1]
        self._end()
        # A span for each node, since viewers drop one that does not nest within the profiler's own.
        with _torch.unobserved():
            for node in _nodes_after(since, output):
                node.register_prehook(functools.partial(self._begin, "backward", layer))
                node.register_hook(self._end)


def _nodes_after(since: int, output: Any) -> set[Node]:
    found: set[Node] = set()
    pending = [tensor.grad_fn for tensor in tensors_in(output)]
    while pending:
        node = pending.pop()
        if node is not None and node not in found and node.next_functions and _torch.number_of(node) > since:
            found.add(node)
            pending += [following for following, _ in node.next_functions]
    return found
