"""Puts the trip to the device, and the gradient's trip back, into the autograd graph."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_wse.streaming import _torch
from lightning_wse.streaming._device_cache import DeviceCache
from lightning_wse.streaming._link import Link
from lightning_wse.streaming._meter import Meter
from lightning_wse.streaming._parameters import Parameters
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import Layout, flatten, is_dense, is_plain


@dataclasses.dataclass
class _Uses:
    """The uses of one MemoryX tensor in a graph, and where the sum of their gradients is growing."""

    source: Tensor
    sender: "Sender"
    count: int = 0
    bytes_on_device: int | None = None  # None until the first gradient arrives.
    sum_at_home: Tensor | None = None


class Sender:
    def __init__(
        self, store: Store, link: Link, cache: DeviceCache, parameters: Parameters, meter: Meter, sums_budget: int
    ) -> None:
        self.device = link.device
        self._store = store
        self._link = link
        self._cache = cache
        self._parameters = parameters
        self._sums = Meter(meter)
        self._sums_budget = sums_budget
        self._anchors: dict[int, tuple[Tensor, _Uses]] = {}
        self._accumulating = False

    def send(self, source: Tensor) -> Tensor:
        """A device tensor that stands for ``source``, in autograd too."""
        with _torch.without_function_modes(), _torch.outside_transforms():
            if not isinstance(source, torch.nn.Parameter):
                self._link.settle()  # It may be a gradient that is still on its way.
            if source.requires_grad and torch.is_grad_enabled():
                return _Use.apply(*self._anchor(source), lambda: self._cache.copy_of(source))
            with torch.inference_mode(False):
                # Some kernels are chosen by this flag, even where no gradient is taken.
                # A view, because autocast would otherwise keep its cast of every weight until the context ends.
                return self._cache.copy_of(source)[...].requires_grad_(source.requires_grad)

    def _anchor(self, source: Tensor) -> tuple[Tensor, _Uses]:
        # One for all uses of a weight, so that their gradients are summed in the order of a plain run.
        found = self._anchors.get(id(source))
        if found is None or (found[0].shape, found[0].dtype) != (source.shape, source.dtype):
            uses = _Uses(source, self)
            found = _Anchor.apply(source, uses), uses
            if source.is_leaf:
                self._anchors[id(source)] = found
        found[1].count += 1
        return found

    def source_of(self, value: Any) -> Any:
        """The MemoryX tensor that ``value`` stands for in autograd, or else ``value``."""
        uses = getattr(getattr(value, "grad_fn", None), "uses", None)
        return uses.source if isinstance(uses, _Uses) else value

    def collect(self, uses: _Uses, term: Tensor) -> Tensor | None:
        """One use's gradient, for autograd to sum on the device; or None, if there is no room and MemoryX sums it."""
        with _torch.without_function_modes():
            if uses.bytes_on_device is None:
                uses.bytes_on_device = 0
                if uses.count == 1 or not (self._accumulating and is_plain(term)):
                    return term
                if self._sums.resident + term.nbytes <= self._sums_budget:
                    uses.bytes_on_device = term.nbytes
                    self._sums.count(resident=term.nbytes)
                    return term
                uses.sum_at_home = self._store.empty(Layout.like(uses.source)._replace(dtype=term.dtype))
                self._download(term, uses.sum_at_home, add=False)
            elif uses.sum_at_home is None:
                return term
            else:
                self._download(term.to_dense(), uses.sum_at_home, add=True)
            return None

    def finish(self, uses: _Uses, gradient: Tensor | None) -> Tensor | None:
        """What autograd should accumulate, once every use has given its gradient."""
        self._sums.count(resident=-(uses.bytes_on_device or 0))
        total, uses.sum_at_home, uses.bytes_on_device = uses.sum_at_home, None, None
        if total is not None:
            self._link.settle()
            return total
        return None if gradient is None else self._return_gradient(uses.source, gradient)

    def forget(self) -> None:
        self._anchors.clear()
        self._cache.clear()

    def bring_home(self, tensor: Tensor) -> Tensor:
        """``tensor`` in MemoryX, or at least on the host."""
        with _torch.without_function_modes():
            if self._store.holds(tensor):
                return tensor
            return _Home.apply(tensor, self) if is_plain(tensor) else tensor.cpu()

    def copy_home(self, tensor: Tensor) -> Tensor:
        home = self._store.empty(Layout.like(tensor))
        self._download(tensor, home, add=False)
        self._link.settle()
        return home

    def _return_gradient(self, source: Tensor, gradient: Tensor) -> Tensor | None:
        """The gradient for autograd to accumulate, or None if it is being accumulated in the background."""
        with _torch.without_function_modes():
            unwatched = self._parameters.is_unwatched(source)
            if not (self._accumulating and unwatched and is_plain(gradient) and is_dense(source)):
                return self.bring_home(gradient)
            total = source.grad
            if total is None:
                source.grad = self._store.empty(Layout.like(source)._replace(dtype=gradient.dtype))
            elif not self._store.holds(total) or total.requires_grad or not is_dense(total):
                return self.bring_home(gradient)
            assert source.grad is not None
            self._download(gradient, source.grad, add=total is not None)
            return None

    def _download(self, tensor: Tensor, home: Tensor, add: bool) -> None:
        with _torch.unobserved(), torch.no_grad():
            if tensor.stride() != home.stride():
                tensor = torch.empty_like(home, device=tensor.device).copy_(tensor)
            self._link.download(flatten(tensor), flatten(home), add)

    @contextlib.contextmanager
    def backward(self, accumulates: bool) -> Iterator[None]:
        """Around one backward pass. Every gradient is in MemoryX when it ends."""
        previous, self._accumulating = self._accumulating, accumulates
        try:
            with self._parameters.hooks_returning(self.bring_home):
                yield
        finally:
            self._accumulating = previous
            self._link.settle()


class OwnFunction(torch.autograd.Function):
    """Takes its MemoryX arguments as they are."""


class _Anchor(OwnFunction):
    """A stand-in on the device that takes no memory, and collects the gradient of a MemoryX tensor."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, uses: _Uses) -> Tensor:
        ctx.uses = uses
        ctx.set_materialize_grads(False)
        return torch.empty_strided(source.shape, (0,) * source.dim(), dtype=source.dtype, device=uses.sender.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return ctx.uses.sender.finish(ctx.uses, gradient), None


class _Use(OwnFunction):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, uses: _Uses, copy: Callable[[], Tensor]) -> Tensor:
        ctx.uses = uses
        ctx.set_materialize_grads(False)
        return copy()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if gradient is None else ctx.uses.sender.collect(ctx.uses, gradient), None, None


class _Home(OwnFunction):
    """Differentiable, for double backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sender: Sender) -> Tensor:
        ctx.device = tensor.device
        return sender.copy_home(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        with _torch.without_function_modes():
            return gradient.to(ctx.device, copy=True), None
