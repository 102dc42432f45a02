"""A Lightning checkpoint in the layout of a Model Zoo one, and the way back."""

import json
import os
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn

from lightning_wse._checks import wrong_version
from lightning_wse.formats._mdl_writer import prepare
from lightning_wse.formats._plain_data import Note, from_plain, to_plain
from lightning_wse.models._description import KEY as MODEL

KEY = "wse_lightning"
VERSION = 1
# In a checkpoint made from a file that Lightning did not save: the entries that were of no use to it.
LEFT_OUT = "wse_left_out"
_RENAMED = {"state_dict": "model", "lr_schedulers": "schedulers", "global_step": "global_step", MODEL: MODEL}
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


def is_named_mdl(path: str | os.PathLike[str]) -> bool:
    return str(path).lower().endswith(".mdl")


def to_model_zoo(checkpoint: Mapping[str, Any], path: str | os.PathLike[str]) -> dict[str, Any]:
    rest = dict(checkpoint)
    state = {theirs: rest.pop(ours) for ours, theirs in _RENAMED.items() if ours in rest}
    if rest.get("optimizer_states"):
        state["optimizer"], *rest["optimizer_states"] = rest["optimizer_states"]
    for name in rest.keys() & _HYPERPARAMETERS:
        rest[name] = _storable(rest[name], name, path)
    own = {"entries": rest, "module_versions": getattr(state.get("model"), "_metadata", None)}
    notes: list[Note] = []
    state = {key: to_plain(value, notes, (key,), packed=False) for key, value in state.items()}
    own = to_plain(own, notes, (KEY,), packed=True)
    # Copies, for Model Zoo's trainer and ours. Lightning reads its own.
    scaler = rest.get("MixedPrecision", rest.get("WSEPrecision"))
    for name, value in (("dataloader", _position(own["entries"])), ("grad_scaler", scaler)):
        if value is not None:
            state[name] = value
    # As text, since a dataset for each of their parts would be slow.
    own["module_versions"] = _as_text(own["module_versions"])
    return {**state, KEY: {"version": VERSION, **own, "types": json.dumps(notes)}}


def _as_text(value: Any) -> Any:
    def is_usual(each: Any) -> bool:
        return isinstance(each, dict) and each.keys() == {"version"} and type(each["version"]) is int

    return json.dumps(value) if isinstance(value, dict) and all(map(is_usual, value.values())) else value


def _storable(settings: Any, name: str, path: str | os.PathLike[str]) -> Any:
    """A run resumes without its hyperparameters, so an object among them must not cost it the checkpoint."""
    if not isinstance(settings, Mapping):
        return settings
    kept = {}
    for key, value in settings.items():
        try:
            prepare({name: to_plain(value, [], (name,), packed=True)}, path)
            kept[key] = value
        except ValueError:
            rank_zero_warn(f"{name}[{key!r}] is left out of .mdl checkpoints, which hold no Python objects.")
    return kept


def _position(entries: Mapping[str, Any]) -> Any:
    loaders = entries.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader", ())
    return loaders[0] if len(loaders) == 1 and loaders[0] else None


def from_model_zoo(state: dict[str, Any], path: str | os.PathLike[str]) -> dict[str, Any]:
    """Raises ValueError. Of a file that Lightning did not save, only the weights are of use."""
    own = state.get(KEY)
    if own is None:
        if not isinstance(state.get("model"), dict):
            raise ValueError(
                f"Cannot load {str(path)!r}: it is not a trainer's checkpoint, since it has no 'model'. "
                "Read it with lightning_wse.formats.load_mdl instead."
            )
        return {
            "state_dict": state["model"],
            "pytorch-lightning_version": pl.__version__,
            "optimizer_states": [],
            "lr_schedulers": [],
            LEFT_OUT: [key for key in state if key not in ("model", "__metadata__", MODEL)],
            **({MODEL: state[MODEL]} if MODEL in state else {}),
        }
    found = own.get("version") if isinstance(own, dict) else None
    if found != VERSION:
        raise ValueError(wrong_version(f"Cannot load {str(path)!r}: its entry {KEY!r}", found, VERSION))
    try:
        return _checkpoint(from_plain(state, json.loads(own["types"])))
    except (LookupError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"Cannot load {str(path)!r}: its entries no longer agree with {KEY!r} ({error!r:.100}). "
            "If you edited it, remove that entry too, and the weights alone will load."
        ) from None


def _checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    checkpoint, versions = state[KEY]["entries"], state[KEY]["module_versions"]
    checkpoint |= {ours: state[theirs] for ours, theirs in _RENAMED.items() if theirs in state}
    if "optimizer" in state:
        checkpoint["optimizer_states"].insert(0, state["optimizer"])
    if versions is not None:
        checkpoint["state_dict"] = OrderedDict(checkpoint["state_dict"])
        vars(checkpoint["state_dict"])["_metadata"] = json.loads(versions) if isinstance(versions, str) else versions
    return checkpoint


def warn_of_left_out(checkpoint: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    if names := checkpoint.get(LEFT_OUT):
        rank_zero_warn(
            f"{path} is a Model Zoo checkpoint, and a Lightning Trainer takes only its weights, not its "
            f"{', '.join(map(str, names))}. Training starts at step 0. "
            "To resume the whole run, use lightning_wse.Trainer."
        )
