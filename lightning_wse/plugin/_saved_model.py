"""Opens a .ckpt or .mdl file for what it says about its model, without building that model."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning_wse.formats import _mdl_reader
from lightning_wse.formats._mdl_layout import DTYPES
from lightning_wse.formats._mdl_lightning import KEY as LIGHTNING
from lightning_wse.formats._mdl_lightning import from_model_zoo
from lightning_wse.formats._model import Model, from_state, plain
from lightning_wse.formats._model_params import from_params, names_a_family
from lightning_wse.models._deferred import Deferred, Weights, cast
from lightning_wse.models._description import Description, read_entry
from lightning_wse.models._hf import _hub
from lightning_wse.models._hf._layout import to_ours
from lightning_wse.models._keys import TABLE, config_of
from lightning_wse.models._loading import has_fused_experts
from lightning_wse.plugin import _checkpoint_reader, _frozen
from lightning_wse.plugin._checkpoint_reader import CheckpointError
from lightning_wse.plugin._sweeper import sweeping
from lightning_wse.streaming import _machine


def format_of(name: str) -> str:
    """One of `ckpt`, `mdl` and `hf`."""
    return {".ckpt": "ckpt", ".mdl": "mdl"}.get(Path(name).suffix.lower(), "hf")


class SavedModel:
    def __init__(self, path: str, stored: dict[str, Any], is_mdl: bool, given: Description | None) -> None:
        self.path = path
        self.stored = stored
        self.is_lightnings = not is_mdl or LIGHTNING in stored
        self.checkpoint = _checkpoint_reader.check_kind(from_model_zoo(stored, path) if is_mdl else stored, path)
        _frozen.check_version(self.checkpoint, path)
        if not isinstance(self.checkpoint.get("state_dict"), Mapping):
            raise _checkpoint_reader.not_lightning(path, "state_dict")
        self.state: Mapping[str, Any] = self.checkpoint["state_dict"]
        self.left_out: dict[str, Any] = self.checkpoint.get(_frozen.KEY, {}).get("weights", {})
        self.given = given

    @functools.cached_property
    def description(self) -> Description | None:
        """None if the model is not one of ours, or its config is nowhere."""
        own = read_entry(self.checkpoint)
        if self.given is not None:
            return dataclasses.replace(self.given, origin=own.origin if own else None)
        if own is not None:
            return own
        history = self.stored.get("__metadata__")
        last = history[-1] if isinstance(history, list | tuple) and history and isinstance(history[-1], dict) else {}
        settings = self.checkpoint.get("hyper_parameters")
        params = last.get("params") or (settings and {"model": settings})
        if not ({TABLE, f"model.{TABLE}"} & {*self.state, *self.left_out} or names_a_family(params)):
            return None
        try:
            return from_params(params, str(last.get("model_name"))) if isinstance(params, Mapping) and params else None
        except ValueError as error:
            raise ValueError(
                f"{self.path}: the config in it is of no use: {error} Give another with --config."
            ) from None

    def model(self) -> Model:
        """Whole and plain."""
        if self.description is None:
            raise ValueError(
                f"{self.path} holds no config of a language model. If its weights are a built-in model's, "
                "give --config with the file that it was trained from."
            )
        try:
            model = from_state(self.description, self.state)
            return plain(Model(self.description, self._base(self.description) | model.weights))
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from None

    def _base(self, description: Description) -> Weights:
        """The frozen weights that the file leaves out, from the pretrained model and verified."""
        origin, advice = description.origin, "Resume the run, and save it without that option."
        problem = "it was saved with exclude_frozen_parameters=True"
        if not self.left_out:
            return {}
        if origin is None or description.family:
            raise ValueError(f"{problem}, and its model is no decoder that started from a Hugging Face one. {advice}")
        stored = _hub.read_weights(_hub.locate(origin.source))
        if description.native:
            stored = to_ours(stored, origin.config, fused_experts=has_fused_experts(config_of(description.config)))
        found: dict[str, Deferred] = {}
        for key, fingerprint in self.left_out.items():
            name = key.removeprefix(description.prefix)
            # A file may lack the prefix of the base model, and has a tied weight once.
            candidate = stored.get(name) or stored.get(name.partition(".")[2])
            if candidate is not None and _frozen._converts_to(candidate.load(), fingerprint):
                found[str(fingerprint)] = cast({name: candidate}, DTYPES[fingerprint["dtype"]])[name]
        if missing := [key for key, fingerprint in self.left_out.items() if str(fingerprint) not in found]:
            raise ValueError(
                f"{problem}, and {origin.source} does not have the {missing[0]} that it left out. {advice}"
            )
        return {key.removeprefix(description.prefix): found[str(each)] for key, each in self.left_out.items()}


@contextlib.contextmanager
def opened(path: str, given: Description | None = None) -> Iterator[SavedModel]:
    """Its checksums are verified, and what is read of it leaves memory again."""
    scratch = _machine.default_folder()
    with _checkpoint_reader.fetch(path, scratch) as file:
        is_mdl = _mdl_reader.is_hdf5(file)
        try:
            stored, mapped = (
                _mdl_reader.read(file, path, scratch) if is_mdl else _checkpoint_reader.read(file, path, scratch, True)
            )
        except CheckpointError as error:
            # These commands have no option that would run a file's code.
            problem, found, _ = str(error).partition("If you trust the file")
            advice = "If you trust the file, load it in Python and save it again without them."
            raise CheckpointError(problem + advice * bool(found)) from None
    with sweeping(mapped.release) if mapped else contextlib.nullcontext():
        yield SavedModel(path, stored, is_mdl, given)
