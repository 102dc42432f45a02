"""Counts a model's work, layer by layer, by watching a step of its twin on the meta device."""

import contextlib
import functools
import gc
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage, nn

from lightning_wse.streaming import _operators, _torch
from lightning_wse.streaming._kernels import PLACES, is_attention
from lightning_wse.streaming._layers import layers_in
from lightning_wse.streaming._tensors import Layout, tensors_in
from lightning_wse.wafer._meta import Valueless
from lightning_wse.wafer._whereabouts import Whereabouts
from lightning_wse.wafer._workload import Layer, Workload

aten = torch.ops.aten

_GRADIENT = "gradient"
# Their results are no activations, whatever they are made from.
_MAKE_GRADIENTS = (aten.embedding_dense_backward.default, aten.stack.default)


def count(
    twin: nn.Module, step: Callable[[], None], samples: int, length: int | None, windows: Mapping[str, int]
) -> Workload:
    """``step`` runs ``twin`` forward and, to train, backward. ``windows`` has the keys that some layers look at."""
    modules = dict(layers_in(twin))
    layers = {module: Layer(name) for name, module in modules.items()}
    names = {parameter: name for name, parameter in twin.named_parameters()}
    unclaimed = dict(names)
    for module, layer in layers.items():
        layer.weights = {unclaimed.pop(each): each.numel() for each in module.parameters() if each in unclaimed}
    rest = Layer("other", {name: each.numel() for each, name in unclaimed.items()})
    for name, keys in windows.items() if length else ():
        if name in modules:
            layers[modules[name]].window_share = min(1.0, keys / (length or 1))
    workload = Workload(samples, length, [], {name for each, name in names.items() if each.requires_grad})
    counter = _Counter(workload, names, rest)

    def enter(module: nn.Module, args: Any) -> None:
        sizes = [each.numel() for each in tensors_in(args[:1]) if each.is_floating_point()]
        workload.widest_input = max([workload.widest_input, *sizes])
        counter.order.setdefault(id(layers[module]), layers[module])

    for module in layers:
        module.register_forward_pre_hook(enter)
    with (
        _torch.without_modes(),
        _without_collection(),
        counter.where.watching(layers),
        mock.patch.object(F, "scaled_dot_product_attention", functools.partial(_fused, F.scaled_dot_product_attention)),
        torch.autograd.graph.saved_tensors_hooks(counter.pack, counter.unpack),
        counter,
    ):
        step()
    workload.layers = [*(counter.order | {id(each): each for each in (*layers.values(), rest)}).values()]
    return workload


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The memory in use must not depend on when the collector happens to run."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _fused(plain: Any, *args: Any, **kwargs: Any) -> Tensor:
    """On the meta device torch would keep every score, as neither a wafer nor a GPU does."""
    given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False)) | kwargs
    query, key, value = given["query"], given["key"], given["value"]
    if not query.is_meta or query.dim() != 4 or query.shape[-1] != value.shape[-1]:
        return plain(*args, **kwargs)
    return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)[0]


class _Counter(_torch.TorchDispatchMode):
    def __init__(self, workload: Workload, names: Mapping[Any, str], rest: Layer) -> None:
        super().__init__()
        self.where: Whereabouts[Layer] = Whereabouts()
        self.order: dict[int, Layer] = {}
        self._workload, self._rest, self._valueless = workload, rest, Valueless()
        # Weights, what is made of nothing else, and their gradients.
        self._weights = weakref.WeakKeyDictionary({each.untyped_storage(): name for each, name in names.items()})
        self._weight_of_node: dict[int, str] = {}
        self._counted: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._saved: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._live = 0

    def pack(self, tensor: Tensor) -> Any:
        """Lets go of it, as streaming does."""
        storage = tensor.untyped_storage()
        if not tensor.is_meta or storage in self._weights:
            return tensor.detach()
        if storage not in self._saved:
            self._saved.add(storage)
            self._workload.saved_bytes += storage.nbytes()
            self._workload.saved_elements += storage.nbytes() // tensor.itemsize
        return Layout.of(tensor)

    def unpack(self, saved: Any) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        return torch.empty_strided(saved.shape, saved.stride, dtype=saved.dtype, device="meta")

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = self._valueless.run(func, args, kwargs or {})
        workload, layer = self._workload, self.where.now(self._rest)
        workload.operations += 1
        if _operators.is_blind(func):
            return result
        inputs, outputs = [*tensors_in(args)], [each for each in tensors_in(result) if each.layout is torch.strided]
        weights = [self._weights.get(each.untyped_storage()) for each in inputs if each.layout is torch.strided]
        node, kind = _torch.running_node(), weights[0] if weights and all(weights) else None
        if places := PLACES.get(func.overloadpacket):
            name = self._count_product(func, args, outputs[0], places, layer)
            kind = _GRADIENT if name and node is not None and not any(weights) else kind
        elif inputs:
            workload.moved_bytes += sum(each.nbytes for each in (*outputs, *inputs[: 1 if kind else None]))
        if func is aten._log_softmax.default:
            layer.logits += result.numel()
        if node is not None and func in _MAKE_GRADIENTS and (any(weights) or func is _MAKE_GRADIENTS[0]):
            kind = _GRADIENT
        for storage in (each.untyped_storage() for each in outputs):
            if kind:
                self._weights.setdefault(storage, kind)
            elif storage not in self._counted and storage not in self._weights:
                self._hold(storage)
        return result

    def _hold(self, storage: UntypedStorage) -> None:
        self._counted.add(storage)
        self._live += storage.nbytes()
        self._workload.working_bytes = max(self._workload.working_bytes, self._live)
        weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, nbytes: int) -> None:
        self._live -= nbytes

    def _count_product(self, func: Any, args: Any, result: Tensor, places: tuple[int, ...], layer: Layer) -> str:
        """Returns the name of the weight that it multiplies, or whose gradient it makes."""
        node, flops = _torch.running_node(), _flops(func, args, result, places)
        name = next(filter(None, (self._weights.get(args[at].untyped_storage()) for at in places)), "")
        if node is None:
            if any(args[at].requires_grad for at in places):
                self._weight_of_node[_torch.newest_node()] = name
        else:
            name = name or self._weight_of_node.get(node, "")
        (layer.forward_flops if node is None else layer.backward_flops)[name] += flops
        self._workload.fused_attention_flops += flops * is_attention(func.overloadpacket)
        return name


def _flops(func: Any, args: Any, result: Tensor, places: tuple[int, ...]) -> int:
    """torch's own counter takes attention's backward for 2.5 forward passes, and the published figures take 2."""
    left, right = args[places[0]], args[places[1]]
    if is_attention(func.overloadpacket):
        query, key = (args[at] for at in places[-3:-1])
        return int(4 * query.numel() * key.shape[-2] * (len(places) - 2))
    if func is aten.convolution.default:
        return int(2 * (left if args[6] else result).numel() * math.prod(right.shape[1:]))
    if func is aten.convolution_backward.default:
        return int(2 * (right if args[7] else left).numel() * math.prod(args[2].shape[1:]) * sum(args[10][:2]))
    return int(2 * left.numel() * (right.shape[-1] if right.dim() > 1 else 1))
