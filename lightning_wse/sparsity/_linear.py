"""Runs linear layers on their live values, for speed, or so that only those cross to the device."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_wse.models._layer_kinds import is_conv1d, is_linear
from lightning_wse.sparsity import _kernels
from lightning_wse.sparsity._kernels import Choice, Matrix
from lightning_wse.sparsity._masked import Masked
from lightning_wse.sparsity._sparsifier import Sparsifier, from_rank_zero
from lightning_wse.streaming import _torch
from lightning_wse.streaming._compact import Compact
from lightning_wse.streaming._engine import Engine
from lightning_wse.streaming._kernels import is_handling
from lightning_wse.streaming._pattern import Rows, gather, places_in, rows_of
from lightning_wse.streaming._sender import OwnFunction

# Each layer's choice is made again when its density has moved by this much.
_DRIFT = 0.02


class Linears:
    def __init__(self, sparsifier: Sparsifier, model: nn.Module) -> None:
        self._sparsifier = sparsifier
        names = {own.weight: name for name, own in sparsifier.weights.items() if not own.is_sharded}
        # A compiler has kernels of its own.
        modules: Any = [] if any(map(_torch.is_compiled, model.modules())) else filter(is_linear, model.modules())
        self._layers = {each: names[each.weight] for each in modules if each.weight in names}
        # By weight: the choice, and the density that it was made for.
        self.choices: dict[str, tuple[Choice, float]] = {}

    def choose(self, tokens: int, device: torch.device) -> None:
        """Every rank calls it, and gets the first one's result."""
        due = {}
        for name in self._layers.values():
            own = self._sparsifier.weights[name]
            is_known = name in self.choices and abs(self.choices[name][1] - own.density) <= _DRIFT
            if own.algorithm._kernel == "auto" and not is_known:
                rows, width = own.weight.shape
                due[name] = _kernels.choose((rows, width), own.density, tokens, device), own.density
        if due:
            self.choices |= from_rank_zero(due)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Through every module's call, since a change to the layers would be copied and pickled with them."""
        with _torch.replace_module_call(self._call) if self._layers else contextlib.nullcontext():
            yield

    def _call(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if module not in self._layers or "forward" in vars(module):
            return call(*args, **kwargs)
        vars(module)["forward"] = functools.partial(self._forward, module)
        try:
            return call(*args, **kwargs)
        finally:
            del vars(module)["forward"]

    def _forward(self, module: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,), name = (*args, *kwargs.values()), self._layers[module]
        own, engine = self._sparsifier.weights[name], self._sparsifier.engine
        choice = self.choices.get(name, (Choice(),))[0]
        if own.algorithm._kernel != "auto":
            choice = Choice(*[own.algorithm._kernel == "sparse"] * 3)
        casts = torch.is_autocast_enabled(x.device.type)
        # The sparse kernels have no 16-bit form, and would escape WSEPrecision's rounding.
        if casts or is_handling() or x.dtype not in (torch.float32, torch.float64):
            choice = Choice()
        crosses = engine is not None and engine.copies and own.pattern is not None
        with _torch.without_function_modes():
            fits = (
                module.weight is own.weight
                and own.weight.is_contiguous()
                and own.has_mask
                and own.live > 0
                and x.numel()
            )
        if not (fits and (crosses or any(choice))) or own.wants_dense_gradient or _torch.is_in_transform():
            return type(module).forward(module, x)
        rows = x.reshape(-1, x.shape[-1])
        rows = rows.to(torch.get_autocast_dtype(x.device.type)) if casts else rows
        result = _Product.apply(rows, own.weight, _Source(own, engine), choice, is_conv1d(module))
        result = result if module.bias is None else result.add_(module.bias)
        return result.view(*x.shape[:-1], -1)


class _Source:
    """Reads a weight anew for each pass, unless the device still has what was read."""

    def __init__(self, own: Masked, engine: Engine | None) -> None:
        self._own, self._pattern = own, own.pattern
        self.engine = engine if engine is not None and engine.copies else None
        self._sent: list[weakref.ref[Tensor]] = []

    def _places(self, weight: Tensor) -> Tensor:
        return places_in(weight, self._own.mask()) if self._pattern is None else self._pattern.places

    def matrix(self, weight: Tensor) -> Matrix:
        (rows, width), parts = weight.shape, [part for each in self._sent if (part := each()) is not None]
        if len(parts) < 3:
            places = self._places(weight)
            parts = [*rows_of(places, weight.shape), gather(weight.detach().flatten(), places)]
            self._sent = [*map(weakref.ref, parts)]
        starts, columns, values = parts if self.engine is None else map(self.engine.send, parts)
        return Matrix(Rows(starts, columns), values, (rows, width))

    def gradient(self, weight: Tensor, values: Tensor) -> Tensor:
        values = values if self.engine is None else self.engine.receive(values)
        if self._pattern is not None:
            return Compact.of(self._pattern, values)
        return weight.new_zeros(weight.numel()).scatter_(0, self._places(weight), values).view(weight.shape)


class _Pass:
    """A forward or a backward pass through one layer."""

    def __init__(self, weight: Tensor, source: _Source, choice: Choice) -> None:
        self._weight, self._source, self._choice = weight, source, choice

    @functools.cached_property
    def _matrix(self) -> Matrix:
        return self._source.matrix(self._weight)

    def product(self, x: Tensor, transposed: bool) -> Tensor:
        if self._choice.of_product(transposed):
            return self._matrix.apply(x, transposed=transposed)
        dense = (self._matrix.dense() if self._source.engine else self._weight).to(x.dtype)
        return x @ (dense if transposed else dense.T)

    def gradient(self, left: Tensor, right: Tensor) -> Tensor:
        if self._choice.gradient:
            return self._source.gradient(self._weight, self._matrix.gradient(left, right))
        dense = left.T @ right
        # In place, the weight's own hook masks it.
        return self._source.gradient(self._weight, self._matrix.live_in(dense)) if self._source.engine else dense


class _Product(OwnFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, source: _Source, choice: Choice, transposed: bool) -> Tensor:
        ctx.plan = source, choice, transposed
        with _torch.without_function_modes():
            ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
            return _Pass(weight, source, choice).product(x, transposed)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (source, choice, transposed) = ctx.saved_tensors, ctx.plan
        own, of_input, of_weight = _Pass(weight, source, choice), None, None
        with _torch.without_function_modes():
            if ctx.needs_input_grad[0]:
                of_input = own.product(gradient, not transposed)
            if ctx.needs_input_grad[1]:
                of_weight = own.gradient(*((x, gradient) if transposed else (gradient, x)))
        return of_input, of_weight, None, None, None
