"""Makes MemoryX tensors behave as if they were on the device, by sending each one to the operation that reads it."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_wse.streaming import _torch
from lightning_wse.streaming._device_cache import DeviceCache
from lightning_wse.streaming._link import Link
from lightning_wse.streaming._parameters import Parameters
from lightning_wse.streaming._sender import OwnFunction, Sender
from lightning_wse.streaming._sizes import format_size
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import map_tensors, tensors_in
from lightning_wse.streaming._too_large import TooLarge, run_on_host

# These need no values, or are about the tensor itself rather than a copy of it.
_ABOUT_THE_TENSOR = frozenset(
    """size dim ndimension numel nelement stride storage_offset element_size is_contiguous is_floating_point
    is_complex is_conj is_neg is_inference is_pinned is_shared is_set_to is_same_size __len__ data_ptr storage
    untyped_storage detach detach_ requires_grad_ register_hook register_post_accumulate_grad_hook retain_grad
    share_memory_ set_ backward grad __deepcopy__ __reduce_ex__ __setstate__ __dir__ __delete__
    _has_compatible_shallow_copy_type""".split()  # noqa: SIM905
)
_READ_ON_HOST = frozenset({"item", "tolist", "numpy", "__array__", "__repr__", "__format__"})
_VIEW_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag"})


class CopyingMode(TorchFunctionMode):
    """Sits above autograd and autocast, which must both see device tensors."""

    def __init__(self, store: Store, link: Link, cache: DeviceCache, parameters: Parameters) -> None:
        super().__init__()
        self.active = False
        self._store = store
        self._link = link
        self._cache = cache
        self._parameters = parameters
        self._sender = Sender(store, link, cache, parameters)
        self._too_large = TooLarge(store, self._sender, cache.budget)
        self._owner = os.getpid()
        self._warned = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with _torch.replace_backward(self._backward), _torch.replace_function_apply(self._apply_function):
            yield

    @contextlib.contextmanager
    def switched(self, active: bool) -> Iterator[None]:
        """While this is off, MemoryX tensors are the host tensors that they really are."""
        previous, self.active = self.active, active
        try:
            if previous != active:
                self._sender.forget()
            with self._entered():
                yield
        finally:
            self.active = previous
            if previous != active:
                self._sender.forget()

    def _entered(self) -> contextlib.AbstractContextManager[Any]:
        return self if self.active and not _torch.is_entered(self) else contextlib.nullcontext()

    def _backward(self, run: Callable[[], Any], accumulates: bool) -> Any:
        with self._sender.backward(accumulates), self._entered():
            return run()

    def _apply_function(self, cls: type, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if issubclass(cls, OwnFunction) or not self.active or not _torch.is_entered(self):
            return apply(*args, **kwargs)
        # Autograd follows only the arguments themselves, not tensors inside them.
        with _torch.without_function_modes():
            args = [self._send(arg) if isinstance(arg, Tensor) and self._is_stored(arg) else arg for arg in args]
        return apply(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if not self.active or name in _ABOUT_THE_TENSOR or os.getpid() != self._owner:
            return func(*args, **kwargs)
        if name in ("__get__", "__set__"):
            attribute = getattr(func.__self__, "__name__", "")
            if attribute not in _VIEW_PROPERTIES:
                return self._get(func, attribute, *args) if name == "__get__" else self._set(func, attribute, *args)
            name = attribute
        if name in _READ_ON_HOST:
            self._link.settle()
            return func(*args, **kwargs)
        return self._compute(func, name, args, kwargs)

    def _get(self, func: Any, attribute: str, tensor: Tensor) -> Any:
        if attribute == "grad":
            self._link.settle()
        elif attribute in ("device", "is_cuda", "is_cpu") and self._is_stored(tensor):
            # Models make their masks and positions on the device of some weight.
            device = self._sender.device
            return device if attribute == "device" else attribute == f"is_{device.type}"
        return func(tensor)

    def _set(self, func: Any, attribute: str, tensor: Tensor, value: Any) -> None:
        if attribute in ("data", "grad") and isinstance(value, Tensor):
            if self._is_stored(tensor):
                self._link.settle()
                value = self._sender.bring_home(value)
            elif self._is_stored(value):
                value = self._send(value)
        func(tensor, value)

    def _is_stored(self, tensor: Tensor) -> bool:
        with _torch.without_function_modes():
            return self._store.holds(tensor) or self._parameters.take_back(tensor)

    def _compute(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = list(tensors_in((args, kwargs)))
        stored = {id(tensor): tensor for tensor in tensors if self._is_stored(tensor)}
        if stored:
            # Clipping and averaging take every weight or gradient in one call.
            if name.startswith("_foreach_") and all(id(each) in stored or not each.dim() for each in tensors):
                return self._on_host(func, name, args, kwargs)
            if any(self._too_large.covers(tensor) for tensor in stored.values()):
                if self._too_large.runs_on_host(name, args):
                    return self._on_host(func, name, args, kwargs)
                if (result := self._too_large.product_in_tiles(name, args, kwargs)) is not None:
                    return result
        sent = {key: self._send(tensor) for key, tensor in stored.items()}
        if sent:
            args, kwargs = map_tensors(lambda tensor: sent.get(id(tensor), tensor), (args, kwargs))
        with _torch.without_function_modes():
            copies = [*sent.values(), *(tensor for tensor in tensors if self._cache.origin(tensor))]
            versions = [_torch.version(copy) for copy in copies]
        result = func(*args, **kwargs)
        with _torch.without_function_modes():
            for copy, version in zip(copies, versions, strict=True):
                if _torch.version(copy) != version:
                    self._cache.write_back(copy)
        # In-place operations return the tensor that they were given.
        return next((stored[key] for key, copy in sent.items() if copy is result), result)

    def _on_host(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._link.settle()
        if name.endswith("_") and name != "__getitem__":
            self._cache.clear()
        return run_on_host(self._store, self._sender.device, func, args, kwargs)

    def _send(self, tensor: Tensor) -> Tensor:
        if self._too_large.covers(tensor) and not self._warned:
            self._warned = True
            warnings.warn(
                f"A tensor of shape {tuple(tensor.shape)} takes {format_size(tensor.nbytes)}, and device_budget leaves "
                f"{format_size(self._cache.budget)} for weights. The operation that reads it cannot be split, so it is "
                "sent whole. Raise device_budget to stay within it.",
                stacklevel=2,
            )
        return self._sender.send(tensor)
