"""Whether a saved position is a position in this data."""

import hashlib
import operator
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_wse._checks import wrong_version
from lightning_wse.data._dataset import Mixture
from lightning_wse.data._order import SampleOrder
from lightning_wse.data._settings import SourceSettings, sources_of


class Identity:
    """Our own states describe the content, so data may move. Model Zoo's hold only its settings."""

    def __init__(self, settings: list[SourceSettings], mixture: Mixture, order: SampleOrder, sort_files: bool) -> None:
        self._settings, self._order, self._sort_files = settings, order, sort_files
        self._outline = {
            "samples": order.samples,
            "sequence_length": mixture.sources[0].sequence_length,
            "shuffle_seed": order.seed if order.shuffle else None,
        }
        sources = [(len(source), source.survey()) for source in mixture.sources]
        content = (sources, mixture.shares, order.seed if len(sources) > 1 else None)
        self._content = hashlib.sha256(repr(content).encode()).hexdigest()[:16]

    def entries(self) -> dict[str, Any]:
        return {"dataset": dict(self._outline), "content": self._content}

    def difference(self, state: Any) -> str | None:
        """What tells the data of ``state`` from this, in words."""
        if not isinstance(state, Mapping):
            return "it is the state of another kind of loader"
        check_version(state)
        saved = state.get("dataset")
        if not isinstance(saved, Mapping) or not _is_count(state.get("samples_streamed")):
            return "it is the state of another kind of loader"
        if "__version__" in state:
            return self._difference_from_model_zoo(saved)
        # The first states had no `content`.
        other = "the samples, their mixture or their subset differ"
        return _changes(saved, self._outline) or (
            other if state.get("content", self._content) != self._content else None
        )

    def _difference_from_model_zoo(self, saved: Mapping[str, Any]) -> str | None:
        order, mixture = self._order, saved.get("mixture_params")
        own = {"shuffle": order.shuffle, "num_samples": order.available and order.samples}
        own["sort_files"] = self._sort_files
        if order.shuffle or mixture:
            own["shuffle_seed"] = order.seed
        if saved.get("max_sequence_length"):
            own["max_sequence_length"] = self._outline["sequence_length"]
        if changes := _changes({**own, **saved}, own):
            return changes
        try:
            sources = sources_of(saved.get("data_dir"), mixture, None)
        except ValueError:
            return "it is the state of another kind of loader"
        named = [part["data_dir"] for part in mixture if part["weight"]] if mixture else [saved["data_dir"]]
        # Model Zoo records a subset only inside a mixture.
        same = len(sources) == len(self._settings) and all(
            _same_folders(names, ours.folders)
            and theirs.weight == ours.weight
            and (not mixture or theirs.subset == ours.subset)
            for names, theirs, ours in zip(named, sources, self._settings, strict=True)
        )
        return None if same else f"it was in {str(mixture or saved['data_dir'])[:200]}"


class Outline:
    """The same for other samples than tokens: their number, their order and, if it is known, their ``content``."""

    def __init__(self, order: SampleOrder, content: str | None = None) -> None:
        self._own: dict[str, Any] = {"samples": order.samples, "shuffle_seed": order.seed if order.shuffle else None}
        self._own |= {} if content is None else {"content": content}

    def entries(self) -> dict[str, Any]:
        return {"dataset": dict(self._own)}

    def difference(self, state: Any) -> str | None:
        saved = state.get("dataset") if isinstance(state, Mapping) else None
        if not isinstance(saved, Mapping) or not _is_count(state.get("samples_streamed")):
            return "it is the state of another kind of loader"
        check_version(state)
        return _changes(saved, self._own) or None


def check_version(state: Mapping[str, Any]) -> None:
    if state.get("version", 1) != 1 and "samples_streamed" in state:
        raise ValueError(wrong_version("The checkpoint's data position", state["version"], 1))


def _is_count(value: Any) -> bool:
    try:
        return operator.index(value) >= 0
    except TypeError:
        return False


def _changes(saved: Mapping[str, Any], own: Mapping[str, Any]) -> str:
    changed = (key for key in own if saved.get(key) != own[key])
    return ", ".join(f"{key} was {saved.get(key)} and is {own[key]}" for key in changed)


def _same_folders(saved: Any, own: list[Path]) -> bool:
    def same(name: str, folder: Path) -> bool:
        if os.path.exists(name):
            return os.path.realpath(name) == os.path.realpath(folder)
        # A relative name from another working folder.
        parts = Path(name).parts
        return folder.parts[-len(parts) :] == parts

    names = saved if isinstance(saved, (list, tuple)) else [saved]
    return len(names) == len(own) and all(map(same, names, own))
