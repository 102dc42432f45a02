"""What `self.log` has gathered so far in an epoch. Plateau schedulers and early stopping act on it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync
from torch import Tensor
from torchmetrics import Metric

_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "dataloader_idx", "metric_attribute")


class _Place(NamedTuple):
    results: dict[str, Any]
    key: str

    def __deepcopy__(self, memo: Any) -> "_Place":
        # Lightning copies each result's metadata as a run ends, which from here would reach the whole model.
        return self


class _Restored(_Metadata):
    place: _Place

    def __ne__(self, other: Any) -> bool:
        # Lightning refuses two `self.log` calls whose arguments differ, but the code may change between two runs.
        results, key = self.place
        if (self.metric_attribute, self.reduce_fx) != (other.metric_attribute, other.reduce_fx):
            results[key] = _ResultMetric(other, is_tensor=other.metric_attribute is None)
        results[key].meta = other
        return False


class Inherited:
    """Drops the restored `callback_metrics` that a whole epoch and a validation have not logged again."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self._trainer = trainer
        self.names: set[str] = set()
        self.validated = False
        self._watched: dict[str, Any] = {}

    def start_epoch(self) -> None:
        if self.names:
            latest = self._trainer._logger_connector._callback_metrics
            self._watched = {name: latest[name] for name in self.names & latest.keys()}
            self.names, self.validated = set(), False

    def end_epoch(self) -> None:
        connector = self._trainer._logger_connector
        while self._watched and (self.validated or not self._trainer.enable_validation):
            name, value = self._watched.popitem()
            if connector._callback_metrics.get(name) is value:
                del connector._callback_metrics[name]
                connector._progress_bar_metrics.pop(name, None)


def sums(trainer: "pl.Trainer") -> dict[str, Any]:
    """Cheap enough to take for every batch: Lightning replaces these tensors, and never edits them."""
    results = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        meta = result.meta
        if not result.has_reset:
            names = ("_forward_cache", "value", "cumulated_batch_size") if result.is_tensor else ("_forward_cache",)
            results[key] = {
                "options": {name: getattr(meta, name) for name in _OPTIONS},
                "reduce_fx": meta.reduce_fx.__name__,
                "sync": [meta.sync.should, meta.sync.rank_zero_only],
                "values": {k: v.detach() for k in names if isinstance(v := getattr(result, k, None), Tensor)},
            }
    # Not the property, which may compute metrics across ranks.
    latest = trainer._logger_connector._callback_metrics
    return {"results": results, "latest": {k: v.detach() for k, v in latest.items() if isinstance(v, Tensor)}}


def metric_states(module: torch.nn.Module) -> dict[str, Any]:
    """The torchmetrics objects' states, which `state_dict` leaves out by default."""

    def copied(value: Any) -> Any:
        return [copied(each) for each in value] if isinstance(value, list) else value.detach().to("cpu", copy=True)

    def plain(value: Any) -> bool:
        return all(map(plain, value)) if isinstance(value, list) else isinstance(value, Tensor)

    return {
        name: {
            "kind": _kind(metric),
            "updates": metric.update_count,
            "state": {k: copied(v) for k, v in metric.metric_state.items()},
        }
        for name, metric in module.named_modules()
        if isinstance(metric, Metric) and metric.update_count and all(map(plain, metric.metric_state.values()))
    }


def _kind(metric: Metric) -> str:
    shapes = {key: list(value.shape) if isinstance(value, Tensor) else None for key, value in metric._defaults.items()}
    return f"{type(metric).__name__}{shapes}"


def restore(
    trainer: "pl.Trainer", saved: Mapping[str, Any], metrics: Mapping[str, Any], inherited: Inherited
) -> list[str]:
    """Returns the names of the torchmetrics objects that their saved states no longer fit."""
    device = trainer.strategy.root_device
    live = {name: each for name, each in trainer.lightning_module.named_modules() if isinstance(each, Metric)}
    changed = sorted(name for name in live.keys() & metrics.keys() if _kind(live[name]) != metrics[name]["kind"])
    live = {name: each for name, each in live.items() if name not in changed}
    for name in live.keys() & metrics.keys():
        live[name]._update_count = metrics[name]["updates"]
        for key, value in metrics[name]["state"].items():
            setattr(live[name], key, move_data_to_device(value, live[name].device))
    results = trainer.fit_loop.epoch_loop._results
    inherited.names = saved["latest"].keys() - {result.meta.name for result in results.values()}
    results.clear()
    for key, entry in saved["results"].items():
        meta = _Restored(**entry["options"], reduce_fx=entry["reduce_fx"])
        meta.place = _Place(results, key)
        inherited.names |= {meta.name, meta.forked_name(on_step=False)}
        meta.sync = _Sync(trainer.strategy.reduce, *entry["sync"])
        result = _ResultMetric(meta, is_tensor="value" in entry["values"])
        vars(result).update(move_data_to_device(entry["values"], device))
        if not result.is_tensor:
            if meta.metric_attribute not in live:
                continue
            result.value = live[meta.metric_attribute]
        result._update_count = 1
        results[key] = result
    trainer._logger_connector._callback_metrics.update(move_data_to_device(saved["latest"], device))
    return changed
