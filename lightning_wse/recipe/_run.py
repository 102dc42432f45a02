"""Runs the phases of a native recipe in turn, from wherever its record says that it stopped."""

import contextlib
import dataclasses
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_wse.models._description import read_entry
from lightning_wse.plugin._checkpoint_reader import read_outline
from lightning_wse.plugin._lightning import phases as loops
from lightning_wse.plugin._patching import swapped
from lightning_wse.recipe import _progress
from lightning_wse.recipe._backend import Backend, Boundaries, lock
from lightning_wse.recipe._errors import UsageError, under_key
from lightning_wse.recipe._exports import check_exports, holding_failures, tell_of_absent_exports
from lightning_wse.recipe._handover import KEY, Handover, end_phase, read_checkpoint
from lightning_wse.recipe._logs import OneLog
from lightning_wse.recipe._outline import Outline, shapes_of
from lightning_wse.recipe._phase import Phase, notify
from lightning_wse.recipe._recipe import Recipe
from lightning_wse.recipe._record import Entry, Record
from lightning_wse.recipe._save_config import SaveNumberedConfig
from lightning_wse.recipe._settings import changed_keys, flat_settings, is_circumstance, is_limit
from lightning_wse.recipe._succession import compare_settings, compare_weights

_SAVES_KEPT = 4


class Run:
    def __init__(self, recipe: Recipe, outlines: Sequence[Outline]) -> None:
        self._recipe = recipe
        self._outlines = outlines
        self._phases = [each.phase for each in outlines]
        self._settings = [flat_settings(each, self._named_checkpoint(each)) for each in self._phases]
        # A trial must not pass for the real thing.
        self._is_trial = any(each.builder.config.trainer.fast_dev_run for each in self._phases)
        self._writes = outlines[0].trainer.is_global_zero and not self._is_trial
        with self._phases[0].placing_errors():
            self._record = Record(outlines[0].folder, writes=self._writes)
        self._backend = Backend()
        self._config = recipe.dump()
        # The phases whose model has been compared with the settings of the weights that it will get.
        self._compared = {each.index for each in self._phases if each.carries_last_weights and self._last_fit(each)}
        # The last fit's final checkpoint, made of the tensors in MemoryX.
        self._in_memory: dict[str, Any] | None = None

    def run(self) -> None:
        folders = [self._record.folder] if self._writes else []
        with contextlib.ExitStack() as stack:
            lock(stack, folders, only_existing=True)
            if not self._is_trial:
                self._record.read()
            start = _progress.first_to_run(self._phases, self._settings, self._record)
            for outline in self._outlines[:start]:
                tell_of_absent_exports(outline, self._record)
            for outline in self._outlines[start:]:
                outline.check_data()
                self._check_named_checkpoint(outline, start)
            check_exports(self._outlines[start:])
            lock(stack, folders)
            for outline in self._outlines[start:]:
                with outline.phase.placing_errors():
                    self._run_phase(outline, is_first=outline.phase.index == start)

    def _last_fit(self, phase: Phase) -> Phase | None:
        return next((each for each in reversed(self._phases[: phase.index]) if each.command == "fit"), None)

    def _named_checkpoint(self, phase: Phase) -> str | None:
        """Not "last", which is what a phase starts from anyway, and what a rerun does."""
        path = phase.own.get("ckpt_path") or (None if self._last_fit(phase) else self._recipe.ckpt_path)
        return None if path == "last" else path

    def _check_named_checkpoint(self, outline: Outline, start: int) -> None:
        phase, path = outline.phase, self._named_checkpoint(outline.phase)
        if path is None or "://" in path:
            return
        with phase.placing_errors(), under_key("ckpt_path"):
            if not phase.carry:
                raise ValueError("`carry` is empty, so nothing would be taken from it.")
            if path == "best" and self._last_fit(phase):
                return
            fits = [each for each in self._outlines[start : phase.index] if each.phase.command == "fit"]
            folders = [folder.resolve() for each in fits for folder in each.checkpoint_folders]
            if os.path.exists(path):
                saved = read_outline(path, phase.builder.config.weights_only)
                if "model" in phase.carry and outline.is_complete:
                    compare_weights(phase, shapes_of(saved.get("state_dict", {})), outline.shapes, path)
                    compare_settings(phase, read_entry(saved), outline.model, path)
                    self._compared.add(phase.index)
            elif path.endswith((".ckpt", ".mdl")) and any(map(Path(path).resolve().is_relative_to, folders)):
                phase.notify(f"ckpt_path: {path} does not exist yet, so an earlier phase has to save it.")
            else:
                raise ValueError(f"there is no checkpoint at {path}.")

    def _handover(self, outline: Outline, resume: str | None) -> Handover:
        phase, last_fit = outline.phase, self._last_fit(outline.phase)
        path, checkpoint = self._named_checkpoint(phase), self._in_memory
        # A phase that only evaluates leaves it for the next.
        if phase.command == "fit" or phase is self._phases[-1] or path or not phase.carry:
            self._in_memory = checkpoint if self._is_trial and phase.command != "fit" else None
        if path == "best" and last_fit:
            best = self._record.entries[last_fit.index].best
            if best is None and not self._is_trial:
                raise UsageError(f"ckpt_path: {last_fit.label} saved no best checkpoint. Give it a ModelCheckpoint.")
            path = best and self._record.resolved(best)
        elif path is None and checkpoint is None and last_fit:
            path = self._record.resolved(str(self._record.entries[last_fit.index].checkpoint))
        if not phase.carry:
            path, checkpoint = None, None
        elif path is not None:
            # A user who is short of space may have deleted what an interrupted phase began with.
            path = resume if resume and "://" not in path and not os.path.exists(path) else path
            checkpoint = read_checkpoint(path, phase.builder.config.weights_only)
        same_class = last_fit is not None and last_fit.builder.module_class is phase.builder.module_class
        return Handover(
            outline,
            checkpoint or {},
            from_file=path is not None,
            resuming=resume is not None,
            is_own_kind=same_class or self._named_checkpoint(phase) is not None,
            is_compared=phase.index in self._compared,
        )

    def _entry(self, phase: Phase) -> tuple[Entry, str | None]:
        """The phase's entry as it starts, and the checkpoint of its own that it resumes from."""
        earlier, settings = self._record.entries.get(phase.index), self._settings[phase.index]
        if earlier is not None and phase.command == "fit":
            for path in map(self._record.resolved, earlier.saves):
                if _is_of(path, earlier.identity, phase):
                    changed = changed_keys(earlier.settings, settings)
                    if edits := [key for key in changed if not is_circumstance(key) and not is_limit(key)]:
                        phase.notify(
                            f"{_progress.listed(phase, edits)} changed since this phase began. It resumes all the "
                            "same, with the checkpoint's optimizer and schedule. To start it again, delete its "
                            f"checkpoints, such as {path}."
                        )
                    return dataclasses.replace(earlier, settings=settings, finished=False), path
            if earlier.finished:
                raise UsageError(f"its checkpoint {earlier.checkpoint} is gone, so the phase cannot be continued.")
        return Entry(uuid.uuid4().hex, settings), None

    def _run_phase(self, outline: Outline, is_first: bool) -> None:
        phase, record = outline.phase, self._record
        entry, resume = self._entry(phase)
        notify(f"{phase.label} of {len(self._phases)}: {phase.command}" + (f", from {resume}" if resume else ""))
        handover = self._handover(outline, resume)
        log = OneLog(record.log_versions, restart=phase.index in record.entries)
        boundaries = Boundaries((phase.index, resume is None), lambda _: record.put(phase.index, entry))
        marks = _Marks(handover, entry.identity)
        # No callback may outlive its phase: Lightning gives each a reference to the module, and so to all its state.
        save_config = [SaveNumberedConfig(self._config)] if is_first else []
        trainer = self._backend.next_trainer(phase, [boundaries, log, marks], save_config)
        model, data = handover.build(trainer)
        steps = record.entries[phase.index - 1].logged_steps if phase.index else 0
        log.join(trainer, steps if phase.command == "fit" else max(steps - 1, 0))
        save = trainer.strategy.save_checkpoint

        def save_checkpoint(checkpoint: dict[str, Any], filepath: str | Path, *args: Any, **kwargs: Any) -> None:
            # Noted first, so that no kill leaves a checkpoint that the record lacks.
            if "optimizer_states" in checkpoint and phase.command == "fit":
                entry.saves = list(dict.fromkeys([record.shortened(filepath), *entry.saves]))[:_SAVES_KEPT]
                record.write()
            save(checkpoint, filepath, *args, **kwargs)

        with boundaries.deferring_sigterm(trainer, phase), swapped(trainer.strategy, save_checkpoint=save_checkpoint):
            # A failed export leaves the phase unfinished, so that a rerun resumes at its end and exports.
            with holding_failures(trainer, record.folder / _final_checkpoint(phase)):
                with handover.starting(trainer, model):
                    phase.builder.call(trainer, model, data, ckpt_path=resume)
                entry.logged_steps = steps
                if phase.command == "fit":
                    self._end_fit(phase, trainer, entry)
            entry.finished = True
            record.write()

    def _end_fit(self, phase: Phase, trainer: Trainer, entry: Entry) -> None:
        entry.checkpoint = _final_checkpoint(phase)
        self._in_memory = end_phase(trainer, None if self._is_trial else self._record.folder / entry.checkpoint)
        entry.logged_steps = loops.logged_steps(trainer)
        best = getattr(trainer.checkpoint_callback, "best_model_path", None)
        entry.best = self._record.shortened(best) if best else None


class _Marks(Callback):
    def __init__(self, handover: Handover, identity: str) -> None:
        self._handover = handover
        self._identity = identity

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = self._handover.entry(trainer, self._identity)


def _final_checkpoint(phase: Phase) -> str:
    return f"checkpoints/phase-{phase.index + 1}.ckpt"


def _is_of(path: str, identity: str, phase: Phase) -> bool:
    """A save that was cut short leaves no file, or another phase's by the same name."""
    filesystem, name = url_to_fs(path)
    if not filesystem.isfile(name):
        return False
    read = read_checkpoint if "://" in path else read_outline
    return bool(read(path, phase.builder.config.weights_only).get(KEY, {}).get("identity") == identity)
