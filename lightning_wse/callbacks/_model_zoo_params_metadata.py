"""Keeps the run's config in its checkpoints."""

import json
from collections.abc import Mapping
from typing import Any

from lightning_wse.callbacks._base import Callback
from lightning_wse.callbacks._view import TrainerView

KEY = "__metadata__"
# The Model Zoo release whose keys the params use.
_RELEASE = "2.4.0"


class ModelZooParamsMetadata(Callback):
    """Adds `{version, model_name, params}` to the list `__metadata__` of the checkpoint that the run started from.

    Args:
        params: The config to store. By default, the Model Zoo file that the run came from.
    """

    def __init__(self, params: dict[str, Any] | None = None) -> None:
        if params is not None and not isinstance(params, Mapping):
            raise ValueError(f"params must be a mapping, not {params!r}.")
        self.params = params
        self._history: list[Any] = []

    def on_load_checkpoint(self, trainer: TrainerView, state_dict: dict) -> None:
        history = state_dict.get(KEY)
        self._history = _plain(history) if isinstance(history, (list, tuple)) else []

    def on_save_checkpoint(self, trainer: TrainerView, state_dict: dict) -> None:
        params = _plain((trainer._params if self.params is None else self.params) or {})
        entry = {"version": _RELEASE, "model_name": _model_name(params) or type(trainer.model).__name__}
        entry["params"] = params
        # A restart of the same run is not a new entry.
        state_dict[KEY] = self._history + ([] if self._history[-1:] == [entry] else [entry])


def _plain(value: Any) -> Any:
    """A path or a date in a checkpoint would have to be unpickled."""
    return json.loads(json.dumps(value, default=str, skipkeys=True))


def _model_name(params: Any) -> str | None:
    for key in ("trainer", "init", "model"):
        params = params.get(key, params) if isinstance(params, dict) else None
    name = params.get("name", params.get("model_name")) if isinstance(params, dict) else None
    return name if isinstance(name, str) else None
