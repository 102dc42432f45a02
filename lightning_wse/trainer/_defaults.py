"""The callbacks and loggers that a Trainer has unless it is given its own, or is told to leave them out."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

from lightning_wse import callbacks, loggers
from lightning_wse.callbacks._performance import Performance


def _unasked(kind: type[Performance]) -> Performance:
    callback = kind()
    callback._is_default = True
    return callback


CALLBACKS: dict[type, Callable[[], Any]] = {
    callbacks.CheckLoss: callbacks.CheckLoss,
    callbacks.ComputeNorm: callbacks.ComputeNorm,
    callbacks.LogOptimizerParamGroup: partial(callbacks.LogOptimizerParamGroup, "lr"),
    callbacks.ModelEvalMetrics: callbacks.ModelEvalMetrics,
    callbacks.RateProfiler: partial(_unasked, callbacks.RateProfiler),
    callbacks.FlopUtilization: partial(_unasked, callbacks.FlopUtilization),
    callbacks.SavePerformanceData: partial(_unasked, callbacks.SavePerformanceData),
    callbacks.ModelZooParamsMetadata: callbacks.ModelZooParamsMetadata,
    callbacks.DumpAvailableTensorNames: callbacks.DumpAvailableTensorNames,
}
LOGGERS: dict[type, Callable[[], Any]] = {
    loggers.ProgressLogger: loggers.ProgressLogger,
    loggers.TensorBoardLogger: loggers.TensorBoardLogger,
}
NAMES = [kind.__name__ for kind in (*CALLBACKS, *LOGGERS)]


def with_defaults(given: Iterable[Any] | None, defaults: Mapping[type, Callable[[], Any]]) -> list[Any]:
    """An item `{"Name": None}` removes a default, as `- Name: null` does in a Model Zoo file."""
    items = list(given or ())
    removed = [name for each in items if isinstance(each, Mapping) for name in _removed(each, defaults)]
    listed = [each for each in items if not isinstance(each, Mapping)]
    absent = (kind for kind in defaults if not any(isinstance(each, kind) for each in listed))
    return listed + [defaults[kind]() for kind in absent if kind.__name__ not in removed]


def _removed(item: Mapping[str, Any], defaults: Collection[type]) -> list[str]:
    names = [kind.__name__ for kind in defaults]
    for name, value in item.items():
        if value is not None or name not in names:
            raise ValueError(f"{dict(item)!r} does not remove a default. Write {{name: None}} for one of {names}.")
    return list(item)
