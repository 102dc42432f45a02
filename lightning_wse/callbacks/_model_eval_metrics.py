"""Logs a model's torchmetrics after each validation."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import Module
from torchmetrics import Metric

from lightning_wse.callbacks._base import Callback
from lightning_wse.callbacks._view import TrainerView, scalars_of


class ModelEvalMetrics(Callback):
    """Logs the metrics that the model's `eval_metrics()` returns by tag, or else its Metric submodules by name."""

    def on_enter_validate(self, trainer: TrainerView, stack: ExitStack, val_dataloader: Any, loop: Any) -> None:
        self._used: set[int] = set()
        for metric in {id(each): each for each in _metrics(trainer.model).values()}.values():
            stack.enter_context(_fresh(metric, self._used))

    def on_validate_end(self, trainer: TrainerView, model: Module, loop: Any) -> None:
        results: dict[str, Any] = {}
        # On every rank, since computing gathers the ranks' states.
        for tag, metric in _metrics(model).items():
            if metric.update_count:
                self._used.add(id(metric))
                value = metric.compute()
                parts = value if isinstance(value, Mapping) else {None: value}
                results |= {tag if key is None else f"{tag}/{key}": each for key, each in parts.items()}
        trainer.log_metrics(**results)
        if trainer._is_global_zero and (numbers := scalars_of(results)):
            trainer.logger.info("Evaluation metrics: %s", ", ".join(f"{k} = {v:.6g}" for k, v in numbers.items()))


def _metrics(module: Module, path: str = "") -> dict[str, Metric]:
    if isinstance(module, Metric):
        return {path: module}
    if callable(own := getattr(module, "eval_metrics", None)) and not isinstance(own, Module):
        return dict(own())
    found: dict[str, Metric] = {}
    for name, child in module.named_children():
        found |= _metrics(child, f"{path}.{name}" if path else name)
    return found


@contextmanager
def _fresh(metric: Metric, used: set[int]) -> Iterator[None]:
    """A metric that the validation never updates belongs to training, and gets back what it had gathered."""
    parts = [each for each in metric.modules() if isinstance(each, Metric)]
    before = [
        vars(each) | {k: copy.copy(v) for k, v in each.metric_state.items() if isinstance(v, list)} for each in parts
    ]
    _reset(metric)
    try:
        yield
    finally:
        # The module, or Lightning, may have reset it by now.
        if metric.update_count or id(metric) in used:
            _reset(metric)
        else:
            for part, attributes in zip(parts, before, strict=True):
                vars(part).update(attributes)


def _reset(metric: Metric) -> None:
    # States that were made in inference mode could not be updated outside it.
    with torch.inference_mode(False):
        metric.reset()
