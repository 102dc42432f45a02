"""Model Zoo's names for the entries of a checkpoint, and what they stand for in one of Lightning's."""

from collections.abc import Collection, Iterable
from typing import Any

from lightning_wse.callbacks._plain_view import PlainView
from lightning_wse.callbacks._view import TrainerView
from lightning_wse.plugin import _frozen, _resume

LIGHTNING = {
    "model": ("state_dict", _frozen.KEY),
    "optimizer": ("optimizer_states",),
    "schedulers": ("lr_schedulers",),
    "global_step": ("global_step", "epoch", "loops", "callbacks"),
    "dataloader": ("loops", _resume.KEY),
}
# Older files of Model Zoo have the second.
_SCHEDULERS = ("schedulers", "lr_scheduler")


def parse(argument: str, states: Any) -> list[str]:
    names = states.split(",") if isinstance(states, str) else states
    if not isinstance(names, (list, tuple)) or not names or not all(isinstance(n, str) and n.strip() for n in names):
        raise ValueError(f"{argument} must name checkpoint entries, as in 'model,optimizer', not {states!r}.")
    return list(dict.fromkeys(name.strip() for name in names))


def keys_of(trainer: TrainerView, name: str) -> tuple[str, ...]:
    if not isinstance(trainer, PlainView):
        return _SCHEDULERS if name in _SCHEDULERS else (name,)
    if name == "grad_scaler":
        return (type(trainer.lightning.precision_plugin).__qualname__,)
    return LIGHTNING.get(name, (name,))


def selected(trainer: TrainerView, names: Iterable[str], present: Collection[str], argument: str) -> set[str]:
    """The keys that hold these entries. An entry that the checkpoint lacks is an error."""
    plain, keys = isinstance(trainer, PlainView), set()
    for name in names:
        found = {key for key in keys_of(trainer, name) if key in present}
        # Lightning stores nothing for a run without a loss scaler.
        if not found and not (plain and name == "grad_scaler"):
            known = [each for each in LIGHTNING if plain and LIGHTNING[each][0] in present] or map(str, present)
            raise ValueError(f"{argument} names {name!r}, which the checkpoint lacks. It has: {', '.join(known)}.")
        keys |= found
    return keys
