"""Trains only the largest entries of each weight."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_wse._checks import wrong_version
from lightning_wse.callbacks._base import Callback, Outputs
from lightning_wse.callbacks._norms import streaming_engine
from lightning_wse.callbacks._view import TrainerView
from lightning_wse.sparsity._filters import Filter

_KEY = "selective_grad"
_VERSION = 1
_DEVIATIONS = 2.25


class Selection(TypedDict, total=False):
    param_filter: str | list[str] | Callable[[str, Tensor], bool] | None
    init_method: Literal["outlier"]


class SelectiveGrad(Callback):
    """Trains only the entries with `abs(w) >= 2.25 * std(abs(w), dim=0)`, as the weights are when training starts.

    Args:
        selective_grads: `param_filter` and `init_method`, or a list of such mappings. The filter is a glob, several,
            or a function of a name and a weight. By default it takes the matrices, but not embeddings, norms or the
            output layer. Weights that no filter takes are trained whole.
    """

    _needs_whole_weights = True

    def __init__(self, selective_grads: Selection | list[Selection]) -> None:
        entries = selective_grads if isinstance(selective_grads, (list, tuple)) else [selective_grads]
        self._filters = [_filter_of(entry) for entry in entries]
        if not self._filters:
            raise ValueError("selective_grads selects nothing. Give at least one param_filter, or {} for the default.")
        self._masks: dict[str, Tensor] = {}
        self._before: dict[str, Tensor] = {}

    def _selected(self, model: Module) -> dict[str, Tensor]:
        return {name: weight for each in self._filters for name, weight in each.select(model).items()}

    def _prepare_model(self, model: Module) -> None:
        self._masks = {}

    def on_train_batch_start(self, trainer: TrainerView, model: Module, batch: Any, batch_idx: int) -> None:
        self._before = {}
        if not self._masks:
            _in_memoryx(trainer, functools.partial(self._make_masks, {}), model)

    def _make_masks(self, saved: Mapping[str, Tensor], model: Module) -> None:
        masks = {}
        for name, weight in self._selected(model).items():
            mask = saved.get(name)
            if mask is None:
                size = weight.abs()
                mask = size >= _DEVIATIONS * size.std(dim=0)
            elif mask.shape != weight.shape:
                raise ValueError(
                    f"SelectiveGrad: the saved mask of {name!r} has the shape {list(mask.shape)}, and the weight has "
                    f"{list(weight.shape)}. Load the checkpoint without its {_KEY!r} entry."
                )
            masks[name] = torch.empty_like(weight, dtype=torch.bool).copy_(mask)
        self._masks = masks

    def on_after_backward(self, trainer: TrainerView, model: Module, outputs: Outputs) -> None:
        if trainer.should_run_optimizer_step:
            _in_memoryx(trainer, self._mask_gradients, model)

    def _mask_gradients(self, model: Module) -> None:
        for name, mask in self._masks.items():
            gradient = model.get_parameter(name).grad
            if gradient is not None:
                gradient.mul_(mask.to(gradient.device))

    def on_before_optimizer_step(self, trainer: TrainerView, model: Module, optimizer: Optimizer) -> None:
        _in_memoryx(trainer, self._remember, model)

    def _remember(self, model: Module) -> None:
        """Weight decay and momentum move an entry even when its gradient is zero."""
        for name in self._masks:
            weight = model.get_parameter(name)
            if weight.grad is not None and name not in self._before:
                self._before[name] = weight.clone()

    def on_after_optimizer_step(self, trainer: TrainerView, model: Module, optimizer: Optimizer) -> None:
        _in_memoryx(trainer, self._restore, model)

    def _restore(self, model: Module) -> None:
        while self._before:
            name, before = self._before.popitem()
            weight = model.get_parameter(name)
            # Through `data`, since a graph that another optimizer still needs may hold a weight that has not moved.
            torch.where(self._masks[name].to(weight.device), weight, before, out=weight.data)

    def on_save_checkpoint(self, trainer: TrainerView, state_dict: dict) -> None:
        state_dict[_KEY] = {"version": _VERSION, "masks": dict(self._masks)}

    def on_load_checkpoint(self, trainer: TrainerView, state_dict: dict) -> None:
        saved = state_dict.get(_KEY, {"version": _VERSION})
        if saved.get("version") != _VERSION:
            raise ValueError(wrong_version(f"The checkpoint's {_KEY!r} entry", saved.get("version"), _VERSION))
        self._masks = {}
        if saved.get("masks"):
            engine = streaming_engine(trainer)
            with contextlib.nullcontext() if engine is None else engine.building():
                _in_memoryx(trainer, functools.partial(self._make_masks, saved["masks"]), trainer.model)


def _filter_of(entry: Any) -> Filter:
    if not isinstance(entry, Mapping) or not entry.keys() <= Selection.__annotations__.keys():
        raise ValueError(f"selective_grads takes mappings with the keys param_filter and init_method, not {entry!r}.")
    if entry.get("init_method", "outlier") != "outlier":
        raise ValueError(
            f"selective_grads: init_method={entry['init_method']!r} is unknown. The only one is 'outlier'."
        )
    return Filter("selective_grads", entry.get("param_filter"))


@torch.no_grad()
def _in_memoryx(trainer: TrainerView, work: Callable[[Module], None], model: Module) -> None:
    """Masks and copies are as large as the weights, so they are made where the weights are."""
    engine = streaming_engine(trainer)
    work(model) if engine is None else engine.on_host(lambda: work(model), births=True)
