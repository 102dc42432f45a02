"""Gives a run its first weights, or another run's whole state, unless it resumes from a checkpoint of its own."""

import contextlib
import os
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_wse.callbacks._base import Callback
from lightning_wse.callbacks._plain_view import PlainView
from lightning_wse.callbacks._rolling_checkpoints import newest_in
from lightning_wse.callbacks._sparsity import SparsityCallback
from lightning_wse.callbacks._view import TrainerView
from lightning_wse.models._loading import load_weights
from lightning_wse.plugin import _frozen
from lightning_wse.plugin._checkpoint_fit import check_fit
from lightning_wse.plugin._lightning.signals import SIGTERM_FILE
from lightning_wse.plugin._lightning.steps import fall_back_on
from lightning_wse.plugin._saved_model import opened
from lightning_wse.plugin._strategy import WSEStrategy
from lightning_wse.sparsity import _stored

_ALLOW = "To start that afresh, set allow_partial_checkpoint."


class StartingPoint(Callback):
    """For Lightning's Trainer. Whatever `ckpt_path` finds comes first, and then neither source is read.

    Args:
        pretrained: A Hugging Face name or folder, whose weights go into the module as it is configured.
        checkpoint: A `.ckpt` or `.mdl` file, or a folder of `RollingCheckpoints`, or the run's folder around that.
        reset: Whether only the checkpoint's weights are taken. If not, the fit resumes from it.
        allow_partial_checkpoint: Whether what a checkpoint lacks starts afresh. If not, that is an error.
    """

    def __init__(
        self,
        pretrained: str | None = None,
        checkpoint: str | os.PathLike | None = None,
        reset: bool = True,
        allow_partial_checkpoint: bool = False,
    ) -> None:
        if pretrained is not None and checkpoint is not None:
            raise ValueError("pretrained and checkpoint are two sources of weights. Give one.")
        if not reset and checkpoint is None:
            raise ValueError("reset=False resumes from `checkpoint`, and none is given.")
        self.pretrained = pretrained
        self.checkpoint = checkpoint
        self.reset = reset
        self.allow_partial_checkpoint = allow_partial_checkpoint
        # In a phase that carries its weights.
        self._is_overruled = False

    def _path(self) -> str:
        given = os.path.expanduser(self.checkpoint or "")
        if "://" in given or os.path.isfile(given):
            return given
        for folder in (Path(given), Path(given, "checkpoints")):
            # That of a SIGTERM lasts only while it is the newest.
            if found := next(folder.glob(SIGTERM_FILE), None) or newest_in(folder):
                return str(found)
        hint = f" Did you mean {given}.ckpt?" * os.path.isfile(f"{given}.ckpt")
        raise ValueError(f"There is no checkpoint to start from at {given}.{hint}")

    def _is_due(self, trainer: pl.Trainer) -> bool:
        return bool(self.pretrained or self.checkpoint) and not (trainer.global_step or self._is_overruled)

    def setup(self, trainer: TrainerView) -> None:
        """After the model is complete, and before the strategy places or splits it."""
        if not isinstance(trainer, PlainView):
            raise ValueError("StartingPoint is for Lightning's Trainer. Here, give `fit` a ckpt_path instead.")
        lightning, module = trainer.lightning, trainer.model
        if lightning.ckpt_path is not None or not self._is_due(lightning):
            return
        strategy, source = lightning.strategy, self.pretrained or self._path()
        with strategy._engine.loading(module) if isinstance(strategy, WSEStrategy) else contextlib.nullcontext():
            load_weights(module, source) if self.pretrained else self._load_checkpoint(trainer, source)
        rank_zero_info(f"Starting from the weights of {source}")

    def _load_checkpoint(self, trainer: PlainView, path: str) -> None:
        with opened(path) as saved:
            module, checkpoint = trainer.model, saved.checkpoint
            weights = checkpoint["state_dict"]
            # Model Zoo keeps them among the weights.
            among = _stored.masks_among(weights, module.state_dict())
            for name in among:
                del weights[name + _stored.SUFFIX]
            for callback in trainer.get_callbacks(SparsityCallback):
                callback._inherited = {_stored.MASKS: checkpoint.get(_stored.MASKS) or among}
            module.on_load_checkpoint(checkpoint)
            if saved.left_out:
                _frozen.check_base(checkpoint, module, path, strict=True)
                _frozen.fill_in(checkpoint, module)
            if self.allow_partial_checkpoint:
                _tell(path, _complete_weights(module, checkpoint))
            advice = f"Configure the model as it was when saved. If weights are only missing: {_ALLOW.lower()}"
            check_fit(module, checkpoint["state_dict"], path, module.strict_loading, advice)
            module.load_state_dict(checkpoint["state_dict"], strict=module.strict_loading)

    def preprocess_checkpoint(self, trainer: TrainerView, state_dict: dict) -> None:
        assert isinstance(trainer, PlainView)
        lightning: Any = trainer.lightning
        fresh = _complete_weights(trainer.model, state_dict) if self.allow_partial_checkpoint else []
        if lightning.state.fn == "fit":
            stateful = [each.state_key for each in lightning.callbacks if getattr(each, "_needs_state", False)]
            lacking = [f"the state of {key}" for key in stateful if key not in state_dict.get("callbacks", {})]
            lacking += ["the optimizer's state"] * (not state_dict.setdefault("optimizer_states", []))
            if lacking and not self.allow_partial_checkpoint:
                raise ValueError(f"{lightning.ckpt_path} lacks {' and '.join(lacking)}. {_ALLOW}")
            fresh += lacking
            if not state_dict.get("lr_schedulers"):
                state_dict["lr_schedulers"] = [{"last_epoch": state_dict.get("global_step", 0)}]
            if 0 <= lightning.max_steps <= state_dict.get("global_step", -1):
                rank_zero_warn(
                    f"{lightning.ckpt_path} has made all {lightning.max_steps} steps, so nothing is trained. To go on, "
                    "ask for more. To start again, give the run another folder."
                )
        _tell(lightning.ckpt_path, fresh)


def _complete_weights(module: pl.LightningModule, checkpoint: dict[str, Any]) -> list[str]:
    """With the module's own values."""
    known = {*checkpoint["state_dict"], *checkpoint.get(_frozen.KEY, {}).get("weights", ())}
    missing = {name: each for name, each in module.state_dict().items() if name not in known}
    checkpoint["state_dict"].update(missing)
    return [f"{len(missing)} weights, such as {next(iter(missing))}"] if missing else []


def _tell(path: str, fresh: list[str]) -> None:
    if fresh:
        rank_zero_warn(f"What {path} lacks starts afresh: {'; '.join(fresh)}.")


def _resumed_from(trainer: pl.Trainer) -> str | None:
    starts = [each for each in trainer.callbacks if isinstance(each, StartingPoint)]  # type: ignore[attr-defined]
    return next((each._path() for each in starts if not each.reset and each._is_due(trainer)), None)


fall_back_on(_resumed_from)
