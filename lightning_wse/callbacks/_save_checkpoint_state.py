"""Writes a second, smaller file beside some checkpoints."""

import os
import string
from typing import Any

from lightning_wse._checks import check_sizes
from lightning_wse.callbacks import _checkpoint_entries as entries
from lightning_wse.callbacks._base import Callback
from lightning_wse.callbacks._plain_view import PlainView
from lightning_wse.callbacks._view import TrainerView
from lightning_wse.formats import load_mdl
from lightning_wse.models._description import KEY as DESCRIPTION
from lightning_wse.plugin._checkpoint_reader import LIGHTNING_VERSION

_FIELDS = {"checkpoint_states", "ckpt_name", "step"}


class SaveCheckpointState(Callback):
    """Saves some entries of each k-th checkpoint, and of a fit's last, in a file of their own.

    Args:
        k: Every how many checkpoints.
        checkpoint_states: The entries, as a list or joined by commas.
        checkpoint_name: The file's name. It may use `{checkpoint_states}`, `{step}` and `{ckpt_name}`, the name of
            the whole checkpoint.
    """

    def __init__(
        self,
        k: int,
        checkpoint_states: str | list[str] = "model",
        checkpoint_name: str = "{checkpoint_states}_{ckpt_name}",
    ) -> None:
        check_sizes(k=k)
        _check_name(checkpoint_name)
        self.k = k
        self.checkpoint_states = entries.parse("checkpoint_states", checkpoint_states)
        self.checkpoint_name = checkpoint_name
        self._count = 0
        self._fitting = False
        self._state: dict | None = None
        # The newest checkpoint's path and step, and whether it has its second file.
        self._newest: tuple[str, int, bool] | None = None

    def on_enter_fit(
        self, trainer: TrainerView, stack: Any, train_dataloader: Any, val_dataloader: Any, loop: Any
    ) -> None:
        self._fitting, self._newest = True, None
        stack.callback(vars(self).update, _fitting=False, _state=None)

    def postprocess_checkpoint(self, trainer: TrainerView, state_dict: dict) -> None:
        self._state = state_dict if self._fitting else None

    def on_after_save_checkpoint(self, trainer: TrainerView, ckpt_path: str | None) -> None:
        state, self._state = self._state, None
        # Such as ModelCheckpoint's `last.ckpt`.
        again = self._newest is not None and self._newest[1] == trainer.global_step
        if ckpt_path is None or again:
            return
        if state is not None:
            # A wrong name shows at the first checkpoint, not the k-th.
            entries.selected(trainer, self.checkpoint_states, state, "checkpoint_states")
        self._count += 1
        self._newest = ckpt_path, trainer.global_step, self._count % self.k == 0
        if self._newest[2]:
            self._write(trainer, state, ckpt_path, trainer.global_step)

    def on_fit_end(self, trainer: TrainerView, loop: Any) -> None:
        if self._newest is not None and not self._newest[2]:
            self._write(trainer, None, *self._newest[:2])

    def _write(self, trainer: TrainerView, state: dict | None, source: str, step: int) -> None:
        """Without ``state`` the entries come from the file, since training may have moved on."""
        folder, ckpt_name = os.path.split(source)
        states = "_".join(self.checkpoint_states)
        name = self.checkpoint_name.format(checkpoint_states=states, ckpt_name=ckpt_name, step=step)
        if name == ckpt_name:
            raise ValueError(f"checkpoint_name gives {name!r}, which would replace the whole checkpoint. Add a prefix.")
        # Weights can be converted only with their description.
        described = {DESCRIPTION} if "model" in self.checkpoint_states else set()
        if state is None and isinstance(trainer, PlainView):
            state = trainer.lightning.strategy.checkpoint_io.load_checkpoint(source, weights_only=True)
        elif state is None:
            wanted = {key for each in self.checkpoint_states for key in entries.keys_of(trainer, each)}
            state = load_mdl(source, entries=wanted | described)
        keys = entries.selected(trainer, self.checkpoint_states, state, "checkpoint_states") | {LIGHTNING_VERSION}
        keys |= described
        trainer._write_checkpoint({key: state[key] for key in state if key in keys}, os.path.join(folder, name))


def _check_name(name: str) -> None:
    try:
        fields = {field for _, field, _, _ in string.Formatter().parse(name) if field is not None}
        valid = fields <= _FIELDS and bool(name.format(checkpoint_states="", ckpt_name="a", step=0))
    except (ValueError, TypeError, LookupError):
        fields, valid = set(), False
    if not valid or not fields & {"ckpt_name", "step"} or name == "{ckpt_name}" or os.sep in name:
        raise ValueError(
            f"checkpoint_name is {name!r}. It must be a new file name that uses {{ckpt_name}} or {{step}}, and no "
            "other field but {checkpoint_states}, as in '{checkpoint_states}_{ckpt_name}'."
        )
