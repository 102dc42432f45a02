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
from lightning_wse.streaming._too_large import TooLarge, is_in_place, run_on_host

# These need no values, or are about the tensor itself rather than a copy of it.
_ABOUT_THE_TENSOR = frozenset(
    """size dim ndimension numel nelement stride storage_offset element_size is_contiguous is_floating_point
    is_complex is_conj is_neg is_inference is_pinned is_shared is_set_to is_same_size __len__ data_ptr storage
    untyped_storage detach detach_ requires_grad_ register_hook register_post_accumulate_grad_hook retain_grad
    share_memory_ set_ backward grad __deepcopy__ __reduce_ex__ __setstate__ __dir__ __delete__
    _has_compatible_shallow_copy_type""".split()  # noqa: SIM905
)
_WRITABLE_READS = frozenset({"numpy", "__array__"})
_READ_ON_HOST = _WRITABLE_READS | {"item", "tolist", "__repr__", "__format__"}
# These update running statistics without counting the edit.
_NORMS = frozenset({"batch_norm", "native_batch_norm", "instance_norm"})
_VIEW_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag"})
# These take host and device tensors together. A recurrent layer's batch sizes have to stay on the host.
_ACROSS_DEVICES = frozenset({"copy_", "to", "type_as", "lstm", "gru", "rnn_tanh", "rnn_relu"})


class CopyingMode(TorchFunctionMode):
    """Sits above autograd and autocast, which must both see device tensors."""

    def __init__(self, store: Store, link: Link, cache: DeviceCache, parameters: Parameters, sender: Sender) -> None:
        super().__init__()
        self.active = False
        self._store = store
        self._link = link
        self._cache = cache
        self._parameters = parameters
        self._sender = sender
        self.too_large = TooLarge(store, self._sender, cache.budget)
        self._owner = os.getpid()
        self._apart = link.device.type != "cpu"  # Whether host and device tensors refuse to mix.
        self._warned = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            _torch.replace_backward(self._backward),
            _torch.replace_function_apply(self._apply_function),
            self if self._apart else contextlib.nullcontext(),
        ):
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

    def _backward(self, run: Callable[[Any], Any], outputs: Any, inputs: Any, accumulates: bool) -> Any:
        # A custom Function was handed copies, and may ask for their gradients after computing with the weights again.
        sources = tuple(map(self._sender.source_of, inputs))
        with self._sender.backward(accumulates), self._entered():
            gradients = run(sources)
        if not gradients or not self.active:
            return gradients
        return tuple(map(self._gradient_for, inputs, sources, gradients))

    def _gradient_for(self, asked: Any, source: Any, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not (isinstance(source, Tensor) and self._is_stored(source)):
            return gradient
        # The gradient of a weight used in tiles is put together on the heap, from where nothing would send it.
        gradient = self._sender.bring_home(gradient)
        return gradient if asked is source else self._send(gradient)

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
        if name in _ABOUT_THE_TENSOR or os.getpid() != self._owner:
            return func(*args, **kwargs)
        if not self.active:
            return self._outside_step(func, name, args, kwargs)
        if name == "_cudnn_rnn_flatten_weight":
            return None  # It would give the copies new memory, and they are gone before the layer runs.
        if name in ("__get__", "__set__"):
            attribute = getattr(func.__self__, "__name__", "")
            if attribute not in _VIEW_PROPERTIES:
                return self._get(func, attribute, *args) if name == "__get__" else self._set(func, attribute, *args)
            name = attribute
        if name in _READ_ON_HOST:
            self._link.settle()
            if name in _WRITABLE_READS and self._is_stored(args[0]):
                self._cache.clear()
            return func(*args, **kwargs)
        return self._compute(func, name, args, kwargs)

    def _outside_step(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A hook may combine a weight with a tensor on the device, as in ``weight.grad *= self.mask``."""
        with _torch.without_function_modes():
            tensors = [] if name in _ACROSS_DEVICES else list(tensors_in((args, kwargs)))
            mixed = any(each.device == self._link.device for each in tensors) and any(map(self._store.holds, tensors))
        if self._apart and mixed:
            with self.switched(True):
                return func(*args, **kwargs)
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            if not self._has_strays(tensors):
                raise
        return self._with_strays(func, name, args, kwargs, {})

    def _has_strays(self, tensors: list[Tensor]) -> bool:
        """Asked only after a failure, since some operations are meant to take lengths or indices on the host."""
        with _torch.without_function_modes():
            return self._apart and {each.device.type for each in tensors} == {"cpu", self._link.device.type}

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
        if not stored:
            try:
                return self._on_device(func, args, kwargs, stored, _targets(name, args))
            except RuntimeError:
                if not self._has_strays(tensors):
                    raise
            return self._with_strays(func, name, args, kwargs, stored)
        # Clipping and averaging take every weight or gradient in one call.
        if name.startswith("_foreach_") and all(id(each) in stored or not each.dim() for each in tensors):
            return self._on_host(func, name, args, kwargs)
        if any(self.too_large.covers(tensor) for tensor in stored.values()):
            if self.too_large.runs_on_host(name, args):
                return self._on_host(func, name, args, kwargs)
            if (result := self.too_large.product_in_tiles(name, args, kwargs)) is not None:
                return result
        if self._apart and name not in _ACROSS_DEVICES:
            return self._with_strays(func, name, args, kwargs, stored)
        return self._on_device(func, args, kwargs, stored, _targets(name, args))

    def _with_strays(
        self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], stored: dict[int, Tensor]
    ) -> Any:
        """What a hook derives from a weight, such as a pruning mask or an average, is left on the host."""
        targets = _targets(name, args)
        strays = {id(each): each for each in tensors_in((args, kwargs)) if id(each) not in stored and each.is_cpu}
        if targets and targets <= strays.keys():
            self._link.settle()
            args, kwargs = map_tensors(Tensor.cpu, (args, kwargs))
            return func(*args, **kwargs)
        moved = {key: each.to(self._link.device) for key, each in strays.items() if each.dim() and key not in targets}
        args, kwargs = map_tensors(lambda tensor: moved.get(id(tensor), tensor), (args, kwargs))
        return self._on_device(func, args, kwargs, stored, targets)

    def _on_device(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], stored: dict[int, Tensor], targets: set[int]
    ) -> Any:
        """Run on copies of the ``stored`` arguments, and carry any edit of a copy back to MemoryX."""
        sent = {key: self._send(tensor) for key, tensor in stored.items()}
        with _torch.without_function_modes():
            copies = sent | {id(each): each for each in tensors_in((args, kwargs)) if self._cache.origin(each)}
            versions = [_torch.version(copy) for copy in copies.values()]
        if sent:
            args, kwargs = map_tensors(lambda tensor: sent.get(id(tensor), tensor), (args, kwargs))
        result = func(*args, **kwargs)
        with _torch.without_function_modes():
            for (key, copy), version in zip(copies.items(), versions, strict=True):
                # Operations over lists do not always count their edits.
                counts = key in targets or _torch.version(copy) != version
                silent = getattr(func, "__name__", "") in _NORMS and copy.dim() == 1 and not copy.requires_grad
                if (counts or silent) and self._cache.origin(copy):
                    self._cache.write_back(copy, counts)
        # In-place operations return the tensor that they were given.
        return next((stored[key] for key, copy in sent.items() if copy is result), result)

    def _on_host(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._link.settle()
        if is_in_place(name):
            self._cache.clear()
        return run_on_host(self._store, self._sender.device, func, args, kwargs)

    def _send(self, tensor: Tensor) -> Tensor:
        if self.too_large.covers(tensor) and not self._warned:
            self._warned = True
            warnings.warn(
                f"A tensor of shape {tuple(tensor.shape)} takes {format_size(tensor.nbytes)}, and device_budget leaves "
                f"{format_size(self._cache.budget)} for weights. The operation that reads it cannot be split, so it is "
                "sent whole. Raise device_budget to stay within it.",
                stacklevel=2,
            )
        return self._sender.send(tensor)


def _targets(name: str, args: tuple[Any, ...]) -> set[int]:
    return {id(tensor) for tensor in tensors_in(args[:1])} if is_in_place(name) else set()
