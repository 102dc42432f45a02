"""What one phase leaves to the next: its final checkpoint, whether still in memory or read from the file."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from lightning_wse._checks import wrong_version
from lightning_wse.callbacks import SparsityCallback, StartingPoint
from lightning_wse.models._drift import DriftWarning
from lightning_wse.plugin import _frozen
from lightning_wse.plugin._checkpoint_io import StreamingCheckpointIO
from lightning_wse.plugin._checkpoint_reader import CheckpointError, check_kind
from lightning_wse.plugin._lightning import phases as loops
from lightning_wse.plugin._patching import swapped
from lightning_wse.recipe import _optimizer_state
from lightning_wse.recipe._freezing import freeze
from lightning_wse.recipe._outline import Outline, shapes_of
from lightning_wse.recipe._settings import data_digests
from lightning_wse.recipe._weights import Heir, off_the_file
from lightning_wse.sparsity import _stored

KEY = "wse_phase"
VERSION = 1


def read_checkpoint(path: str, weights_only: bool | None) -> dict[str, Any]:
    checkpoint = check_kind(StreamingCheckpointIO().load_checkpoint(path, weights_only=weights_only), path)
    _frozen.check_version(checkpoint, path)
    found = checkpoint.get(KEY, {}).get("version", VERSION)
    if found != VERSION:
        raise CheckpointError.about(path, wrong_version(f"its entry {KEY!r}", found, VERSION))
    return checkpoint


class Handover:
    """Starts one phase from ``checkpoint``, of which it keeps only what the phase carries.

    ``is_own_kind`` says whether the module may expect its own entries there, and ``is_compared`` whether a change of
    the model's settings has been told already.
    """

    def __init__(
        self,
        outline: Outline,
        checkpoint: dict[str, Any],
        *,
        from_file: bool,
        resuming: bool,
        is_own_kind: bool,
        is_compared: bool,
    ) -> None:
        self._phase = phase = outline.phase
        self._from_file = from_file
        self._resuming = resuming
        self._is_compared = is_compared
        self._entry = checkpoint.get(KEY, {})
        # An interrupted phase is built as it was at first, and then gets the rest from its own checkpoint.
        self._carry = phase.carry if phase.command == "fit" and not resuming else phase.carry & {"model"}
        self._weights = dict(checkpoint.get("state_dict", {})) if "model" in self._carry else {}
        self._carries_weights = bool(self._weights)
        self._shapes = shapes_of(checkpoint.get("state_dict", {}))
        large = ("state_dict", "current_model_state", "optimizer_states", "callbacks", "wse_resume", KEY)
        self._rest = {key: value for key, value in checkpoint.items() if key not in large}
        entry = self._rest.pop(_stored.KEY, None)
        masks = self._rest.pop(_stored.MASKS, None) or _stored.masks_among(self._weights, outline.shapes)
        shapes = outline.shapes if outline.is_complete else self._shapes
        # A weight that starts afresh gets a new mask too.
        masks = {name: each for name, each in masks.items() if name in self._weights and shapes.get(name) == each.shape}
        self._sparsity = (
            {} if resuming else {_stored.MASKS: masks, _stored.KEY: entry if "global_step" in self._carry else None}
        )
        saved = checkpoint.get("optimizer_states", []) if "optimizer" in self._carry else []
        self._states = _optimizer_state.by_slot(self._entry.get("optimizers", []), saved)
        self._undescribed = [] if "optimizers" in self._entry else saved
        self._tells_module = is_own_kind and bool(self._weights) and not resuming
        if outline.is_complete:
            self._drop_what_cannot_fit(outline)
        self._same_seed = self._entry.get("seed") == phase.builder.config.seed_everything and bool(self._weights)
        self._data_random: dict[str, Any] = {}

    def _drop_what_cannot_fit(self, outline: Outline) -> None:
        shapes, names = outline.shapes, outline.model.state_dict().keys()
        unfit = {name for name, shape in self._shapes.items() if shapes.get(name, shape) != shape}
        self._weights = {name: each for name, each in self._weights.items() if name in names and name not in unfit}
        if outline.optimizers is not None:
            wanted = _optimizer_state.trained_slots(outline.model, outline.optimizers)
            self._states = [{slot: each[slot] for slot in each.keys() & wanted} for each in self._states]

    def build(self, trainer: Trainer) -> tuple[LightningModule, LightningDataModule | None]:
        builder = self._phase.builder
        self._heir = Heir(self._phase, trainer, self._weights, from_file=self._from_file)
        model = self._heir.build()
        # Data that is made or split at random must come out as it did, however much the model has drawn.
        if self._same_seed and "data_random" in self._entry:
            builder.seed()
            loops.restore_random_states(trainer, self._entry["data_random"])
        self._data_random = loops.random_states(trainer)
        return model, builder.build_data()

    @contextlib.contextmanager
    def starting(self, trainer: Trainer, model: LightningModule) -> Iterator[None]:
        """Around the Trainer's call."""
        strategy = trainer.strategy
        setup, setup_optimizers = strategy.setup, strategy.setup_optimizers
        same_samples, same_data = (a == b for a, b in zip(self._entry.get("data", "--"), self._digests, strict=True))
        reads_on = "dataloader" in self._carry

        def before_setup(trainer: Trainer) -> None:
            if not self._resuming:
                self._heir.fill(model)
            if self._tells_module:
                with warnings.catch_warnings():
                    if self._is_compared:
                        warnings.simplefilter("ignore", DriftWarning)
                    model.on_load_checkpoint(self._rest | {"state_dict": model.state_dict()})
            self._heir.release()
            freeze(model, self._phase.own.get("freeze", ()))
            state = self._rest.get(type(trainer.datamodule).__qualname__)  # type: ignore[attr-defined]
            if state and reads_on and same_data:
                trainer.datamodule.load_state_dict(copy.deepcopy(state))  # type: ignore[attr-defined]
            setup(trainer)

        def with_state(trainer: Trainer) -> None:
            setup_optimizers(trainer)
            self._restore_optimizers(trainer)

        if "global_step" in self._carry:
            loops.set_global_step(trainer, self._rest.get("global_step", 0))
        self._restore_scale(trainer)
        sparsity, self._sparsity = self._sparsity, {}
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, SparsityCallback):
                callback._inherited = sparsity
            if isinstance(callback, StartingPoint):
                callback._is_overruled = self._carries_weights
        del sparsity
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._heir.following_configure_model(model))
            stack.enter_context(swapped(strategy, setup=before_setup, setup_optimizers=with_state))
            places = self._entry.get("ranks", [])
            if places and self._phase.command == "fit" and not self._resuming:
                same_ranks = len(places) == trainer.world_size
                place = copy.deepcopy(places[trainer.global_rank if same_ranks else 0])
                options = {"states": reads_on and same_samples, "within_pass": reads_on and same_data and same_ranks}
                random, tell = self._same_seed and same_ranks, self._tell_of_new_pass if reads_on else lambda _: None
                stack.enter_context(loops.continuing(trainer, place, tell, random=random, **options))
            yield

    def _tell_of_new_pass(self, reason: str) -> None:
        self._phase.notify(f"data: the last pass was not finished, and this phase begins a new one, since {reason}.")

    @functools.cached_property
    def _digests(self) -> list[str]:
        return data_digests(self._phase.builder.settings)

    def _restore_scale(self, trainer: Trainer) -> None:
        scaler, saved = trainer.scaler, self._rest.get(type(trainer.precision_plugin).__qualname__, {})
        if "grad_scaler" in self._carry and scaler is not None and "scale" in saved:
            scaler.load_state_dict(scaler.state_dict() | {key: saved[key] for key in ("scale", "_growth_tracker")})

    def _restore_optimizers(self, trainer: Trainer) -> None:
        saved, self._undescribed = self._undescribed, []
        model = trainer.lightning_module
        if (
            saved
            and self._shapes == shapes_of(model.state_dict())
            and _optimizer_state.look_alike(trainer.optimizers, saved)
        ):
            self._states = _optimizer_state.by_slot(_optimizer_state.describe(model, trainer.optimizers), saved)
        elif saved:
            self._phase.notify("ckpt_path: it is of another optimizer or model, so the optimizer starts afresh.")
        own = functools.partial(off_the_file, trainer) if self._from_file else lambda tensor: tensor
        _optimizer_state.restore(trainer, self._states, own)
        if "schedulers" in self._carry:
            _optimizer_state.advance_schedulers(trainer, self._rest.get("lr_schedulers", ()))

    def entry(self, trainer: Trainer, identity: str) -> dict[str, Any]:
        """What each checkpoint of the phase gains, so that another phase can start from it."""
        return {
            "version": VERSION,
            "identity": identity,
            "optimizers": _optimizer_state.describe(trainer.lightning_module, trainer.optimizers),
            "seed": self._phase.builder.config.seed_everything,
            "data": self._digests,
            "data_random": self._data_random,
        }


def end_phase(trainer: Trainer, path: Path | None) -> dict[str, Any]:
    """The final checkpoint. Its tensors are the model's and the optimizer's own."""
    checkpoint = loops.dump_checkpoint(trainer)
    places = [loops.place_at_end(trainer)] * trainer.world_size
    if trainer.world_size > 1:
        dist.all_gather_object(places, places[0])
    checkpoint[KEY]["ranks"] = places
    if path is not None:
        # Whole, since a frozen weight may have been trained by an earlier phase.
        with swapped(trainer.strategy, _exclude_frozen=False, _base=None):
            trainer.strategy.save_checkpoint(checkpoint, path)
        trainer.strategy.barrier()
    return checkpoint
