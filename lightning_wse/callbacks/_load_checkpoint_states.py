"""Loads only some entries of a checkpoint."""

from typing import Any

from lightning_wse.callbacks import _checkpoint_entries as entries
from lightning_wse.callbacks._base import Callback
from lightning_wse.callbacks._plain_view import PlainView
from lightning_wse.callbacks._view import TrainerView
from lightning_wse.plugin import _frozen, _resume
from lightning_wse.plugin._lightning import progress
from lightning_wse.sparsity import _stored

_ARGUMENT = "load_checkpoint_states"
# These describe the other entries, and hold nothing that training goes on from.
_ALWAYS = {"wse_trainer", "__metadata__"}


class LoadCheckpointStates(Callback):
    """What is not named starts afresh.

    Args:
        load_checkpoint_states: "all", or some of model, optimizer, schedulers, global_step, dataloader,
            grad_scaler and sparsity, as a list or joined by commas.
    """

    def __init__(self, load_checkpoint_states: str | list[str] = "all") -> None:
        names = entries.parse(_ARGUMENT, load_checkpoint_states)
        if "all" in names and len(names) > 1:
            raise ValueError(f"{_ARGUMENT} is {load_checkpoint_states!r}. Give either 'all' or the entries' names.")
        self.states: frozenset[str] | None = None if names == ["all"] else frozenset(names)

    def preprocess_checkpoint(self, trainer: TrainerView, state_dict: dict) -> None:
        if self.states is None:
            return
        kept = entries.selected(trainer, sorted(self.states), state_dict, _ARGUMENT)
        if isinstance(trainer, PlainView):
            _filter_lightning(trainer, state_dict, self.states)
        else:
            for key in state_dict.keys() - kept - _ALWAYS:
                del state_dict[key]


def _filter_lightning(trainer: PlainView, checkpoint: dict[str, Any], states: frozenset[str]) -> None:
    """Lightning insists on some entries, and a module's hooks may on its own, so those stay or are emptied."""
    if "dataloader" in states and "global_step" not in states:
        raise ValueError(
            f"{_ARGUMENT} names dataloader without global_step, but a Lightning checkpoint keeps the place in the data "
            "in its step counters. Name both or neither."
        )
    dropped = [key for name in {"global_step", "grad_scaler"} - states for key in entries.keys_of(trainer, name)]
    if "model" not in states:
        checkpoint["state_dict"] = trainer.model.state_dict()
        dropped += [_frozen.KEY, _stored.MASKS]
    if not states & {"global_step", _stored.KEY}:
        dropped.append(_stored.KEY)
    for name in {"optimizer", "schedulers"} - states:
        checkpoint[entries.LIGHTNING[name][0]] = []
        for rank in filter(None, checkpoint.get(_resume.KEY, {}).get("ranks", ())):
            rank.pop("rates", None)
    if "dataloader" not in states:
        dropped.append(_resume.KEY)
        if "global_step" in states and "loops" in checkpoint:
            progress.rewind_epoch(checkpoint["loops"]["fit_loop"])
    for key in dropped:
        checkpoint.pop(key, None)
