"""Low-rank adapters, added beside a layer's weight so that its class, its names and its ties all stay."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_wse.models._layer_kinds import is_conv1d
from lightning_wse.models._lora_params import LoraConfig, LoraParams, lora_configs
from lightning_wse.models._parts import indifferent

_NAMES = ("lora_A", "lora_B")


def make_model_lora(model: nn.Module, lora_params: LoraParams | Sequence[LoraParams]) -> nn.Module:
    """Adds `lora_A` and `lora_B` to the chosen Linear and Embedding layers of ``model``, and freezes all else.

    Only the head of one of our models for a task with labels goes on training whole.
    A layer follows the first entry that matches it. One that has adapters of that rank already keeps them.
    """
    paths = list(_paths((model,)))
    adapters: dict[nn.Module, _Adapter] = {}
    for config in lora_configs(lora_params):
        matches = [path for path in paths if path[-1] not in adapters and set(config.targets) <= _class_names(path)]
        if not matches:
            raise ValueError(_no_match(config, paths))
        adapters |= {path[-1]: _Adapter(config, path) for path in matches}
    for parameter in model.parameters():
        parameter.requires_grad_(False).grad = None
    for adapter in adapters.values():
        if adapter.config.r:
            adapter.attach()
    for module in model.modules():
        if getattr(module, "_stays_frozen", False):  # Such as the reference of DPO.
            module.requires_grad_(False)
        if getattr(module, "_stays_trainable", False):  # A task's head, which may be as it was drawn.
            module.requires_grad_(True)
    return model


def _paths(path: tuple[nn.Module, ...]) -> Iterator[tuple[nn.Module, ...]]:
    if isinstance(path[-1], (nn.Linear, nn.Embedding)) or is_conv1d(path[-1]):
        yield path
    for child in path[-1].children():
        yield from _paths((*path, child))


def _class_names(path: Sequence[nn.Module]) -> set[str]:
    return {kind.__name__ for module in path for kind in type(module).__mro__}


def _no_match(config: LoraConfig, paths: list[tuple[nn.Module, ...]]) -> str:
    known = sorted({type(module).__name__ for path in paths for module in path})
    return (
        f"lora_params: target_modules={config.target_modules!r} matches no Linear or Embedding layer that an earlier "
        "entry has not taken. It lists names of classes, which must all occur on the way from the model to the layer. "
        f"This model has: {', '.join(known) or 'no such layer'}."
    )


class _Adapter:
    """Hooks on one layer. They add the adapter's output to the layer's, or show it the merged weight for one call."""

    def __init__(self, config: LoraConfig, path: tuple[nn.Module, ...]) -> None:
        layer: Any = path[-1]
        self.config = config
        self.layer = layer
        self._is_table = isinstance(layer, nn.Embedding)
        # torch's attention reads the weight of its output layer, and never calls it.
        self._caller = path[-2] if len(path) > 1 and isinstance(path[-2], nn.MultiheadAttention) else layer
        stock = type(layer).forward in (nn.Linear.forward, nn.Embedding.forward) or is_conv1d(layer)
        self._always_merges = not stock or self._caller is not layer
        self._can_merge = "weight" in dict(layer.named_parameters(recurse=False))
        self._transposed = self._is_table or is_conv1d(layer) or (config.fan_in_fan_out and not stock)
        if config.r:
            self._check(f"a {type(layer).__name__}" + (f" in {type(path[-2]).__name__}" if len(path) > 1 else ""))

    def _check(self, where: str) -> None:
        config, layer = self.config, self.layer
        if nn.parameter.is_lazy(layer.weight):
            raise ValueError(
                f"Lora cannot adapt {where}, which has no shape yet. Run one batch through the model first."
            )
        if hasattr(layer, "lora_A") and len(layer.lora_A) != config.r:
            raise ValueError(
                f"lora_params: r={config.r}, but {where} has adapters of rank {len(layer.lora_A)} already."
            )
        if self._always_merges and (not self._can_merge or (config.dropout and not self._is_table)):
            raise ValueError(
                f"Lora can adapt {where} only through its weight, since it is not run by torch's own `forward`. That "
                "takes dropout=0 and a weight that is a plain parameter. Or leave it out with target_modules."
            )
        if config.fan_in_fan_out and not self._transposed:
            warnings.warn("Lora: fan_in_fan_out does not apply to torch's Linear, whose layout is known.", stacklevel=2)

    def attach(self) -> None:
        layer = self.layer
        if (earlier := getattr(layer, "_lora", None)) is not None:
            earlier.config = self.config
        else:
            layer._lora = self
            for name, values in zip(_NAMES, self._fresh(layer.weight), strict=True):
                layer.register_parameter(name, nn.Parameter(values))
            layer.register_load_state_dict_pre_hook(_before_load)
            self._caller.register_forward_pre_hook(self._before_call)
            # First, so that other hooks see the adapted output.
            self._caller.register_forward_hook(self._after_call, prepend=True, with_kwargs=True, always_call=True)
        for name in _NAMES:
            getattr(layer, name).requires_grad_(True)

    def _fresh(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        outputs, inputs = reversed(weight.shape) if self._transposed else weight.shape
        a, b = weight.new_zeros(self.config.r, inputs), weight.new_zeros(outputs, self.config.r)
        nn.init.normal_(b) if self._is_table else nn.init.kaiming_uniform_(a, a=math.sqrt(5))
        return a, b

    @property
    def _merges(self) -> bool:
        return self._always_merges or (self.config.merge_weights and self._can_merge and not self.layer.training)

    @indifferent
    def _before_call(self, caller: nn.Module, args: Any) -> None:
        if self._merges:
            layer = self.layer
            # A new tensor, since subtracting the change afterwards would leave rounding errors in the weight.
            with torch.autocast(layer.weight.device.type, enabled=False):
                change = layer.lora_B @ layer.lora_A * self.config.scale
            vars(layer)["weight"] = layer.weight + (change.T if self._transposed else change)

    @indifferent
    def _after_call(self, caller: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Tensor | None:
        layer, config = self.layer, self.config
        if self._merges:
            vars(layer).pop("weight", None)
            return None
        if output is None:  # The layer has raised an error.
            return None
        inputs = args[0] if args else next(iter(kwargs.values()))
        if self._is_table:
            low = functional.embedding(inputs, layer.lora_A.T, layer.padding_idx)
        else:
            low = functional.linear(functional.dropout(inputs, config.dropout, layer.training), layer.lora_A)
        return output + functional.linear(low, layer.lora_B) * config.scale

    def complete(self, state: dict[str, Any], prefix: str) -> None:
        """The base model's weights stand for the base model, so they come with adapters that change nothing."""
        layer = self.layer
        own = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
        if not any("weight" in key for key in own) or any(name in own for name in _NAMES):
            return
        a, b = layer.lora_A.detach(), layer.lora_B.detach()
        if a.is_meta and prefix + "weight" in state:
            a, b = self._fresh(state[prefix + "weight"])
        values = (torch.zeros_like(a), b) if self._is_table else (a, torch.zeros_like(b))
        state.update({prefix + name: each for name, each in zip(_NAMES, values, strict=True)})


def _before_load(layer: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    layer._lora.complete(state, prefix)
