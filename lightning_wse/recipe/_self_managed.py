"""Runs the phases of a module that keeps its own checkpoints, limits and logs, as Model Zoo's adapter does."""

import contextlib
import os
import uuid
from collections.abc import Sequence
from typing import Any, cast

from lightning.pytorch import Trainer

from lightning_wse.recipe import _progress
from lightning_wse.recipe._backend import Backend, Boundaries, lock
from lightning_wse.recipe._check import Outline, freeze
from lightning_wse.recipe._phase import Phase, notify
from lightning_wse.recipe._recipe import Recipe
from lightning_wse.recipe._record import Entry, Record
from lightning_wse.recipe._self_managed_check import (
    check_files,
    check_folders,
    check_succession,
    follows,
    module_of,
    without_effect,
)
from lightning_wse.recipe._settings import changed_keys, digest, flat_settings, is_circumstance
from lightning_wse.recipe._weights import Heir
from lightning_wse.trainer import ModelZooModule
from lightning_wse.trainer._phase import PhaseContext

# A rerun with another value of one of these is a new phase, and not the old one going on.
_DEFINING = ("model", "optimizer", "schedulers", "seed")


class SelfManagedRun:
    def __init__(self, recipe: Recipe, outlines: Sequence[Outline]) -> None:
        check_succession(outlines)
        check_folders(outlines)
        self._recipe = recipe
        self._outlines = outlines
        self._config = recipe.dump()
        self._notices: list[str] | None = [*recipe.notices, *without_effect(outlines)]
        self._backend = Backend()
        # What the last phase of this process left.
        self._state: Any = None
        self._weights: dict[str, Any] = {}

    def _context(self, phase: Phase, **known: Any) -> PhaseContext:
        params = self._recipe.params[phase.index] if phase.index < len(self._recipe.params) else None
        notices, self._notices = self._notices, None
        return PhaseContext(phase.index + 1, config=self._config, params=params, notices=notices, **known)

    def evaluate(self, command: str, ckpt_paths: Sequence[str]) -> None:
        """Each phase in turn. Without ``ckpt_paths``, each takes the checkpoints that it names itself."""
        ckpt_paths = ckpt_paths or [path for path in [self._recipe.ckpt_path] if path]
        for outline in self._outlines:
            named = (*ckpt_paths, self._named_checkpoint(outline) if command == "validate" else None, None)
            check_files([outline], named[:1])
        for phase in (each.phase for each in self._outlines):
            with phase.placing_errors():
                trainer = self._backend.next_trainer(phase)
                module = cast(ModelZooModule, phase.builder.build_model(trainer))
                own = [phase.own["ckpt_path"]] if "ckpt_path" in phase.own else []
                module._begin_phase(self._context(phase, command=command), ckpt_paths or own)
                phase.builder.call(trainer, module, phase.builder.build_data(), ckpt_path=None)
                module._end_phase()
                del module, trainer

    def fit(self) -> None:
        writes = self._outlines[0].trainer.is_global_zero
        folders = [each.folder.resolve() for each in self._outlines]
        records = {
            folder: Record(each.folder, writes=writes) for folder, each in zip(folders, self._outlines, strict=True)
        }
        with contextlib.ExitStack() as stack:
            lock(stack, records if writes else (), only_existing=True)
            self._records = [records[folder].read() for folder in folders]
            start = self._first_to_run()
            remaining = self._outlines[start:]
            # An interrupted phase may no longer need what it started from, and says so itself if it does.
            named = [None if self._restarts(each, start) else self._named_checkpoint(each) for each in remaining]
            check_files(remaining, named)
            lock(stack, records if writes else ())
            for outline in remaining:
                with outline.phase.placing_errors():
                    self._run_phase(outline, restart=self._restarts(outline, start))

    def _given_checkpoint(self, phase: Phase) -> str | None:
        return phase.own.get("ckpt_path") or (None if phase.index else self._recipe.ckpt_path)

    def _named_checkpoint(self, outline: Outline) -> str | None:
        return self._given_checkpoint(outline.phase) or module_of(outline)._named_checkpoint

    def _settings(self, outline: Outline) -> dict[str, str]:
        settings = flat_settings(outline.phase, self._named_checkpoint(outline))
        return {key: value for key, value in settings.items() if not key.startswith("model.init_args.ckpt_path")}

    def _earlier_entry(self, index: int) -> Entry | None:
        """A rerun need not repeat the checkpoint that it started from, but another one makes it a new run."""
        entry = self._records[index].entries.get(index) if index < len(self._records) else None
        if entry is None or entry.identity.partition("-")[0] != self._lineage(index):
            return None
        changed = changed_keys(entry.settings, self._settings(self._outlines[index]))
        return None if any(map(_is_defining, changed)) else entry

    def _lineage(self, index: int) -> str:
        """A phase that follows a new one is new too."""
        before = self._records[index - 1].entries.get(index - 1) if index else None
        return digest(before and before.identity)

    def _restarts(self, outline: Outline, start: int) -> bool:
        return outline.phase.index == start and self._earlier_entry(start) is not None

    def _first_to_run(self) -> int:
        for index, outline in enumerate(self._outlines):
            phase, entry, record = outline.phase, self._earlier_entry(index), self._records[index]
            if entry is None or not entry.finished:
                return index
            now = self._settings(outline)
            changed = changed_keys(entry.settings, now)
            edits = [key for key in changed if not is_circumstance(key)]
            kept = entry.checkpoint is not None and os.path.isfile(record.resolved(entry.checkpoint))
            if (edits or not kept) and self._earlier_entry(index + 1) is None:
                return index
            if edits:
                _progress.refuse_edit(phase, edits, entry.settings, now, record)
            _progress.skip(phase, changed)
        return len(self._outlines)

    def _run_phase(self, outline: Outline, *, restart: bool) -> None:
        phase, count = outline.phase, len(self._outlines)
        index, record = phase.index, self._records[phase.index]
        if count > 1:
            notify(f"{phase.label} of {count}: {phase.command}")
        entry = Entry(f"{self._lineage(index)}-{uuid.uuid4().hex}", self._settings(outline))
        if restart:
            earlier = record.entries[index]
            entry = Entry(earlier.identity, entry.settings | {"ckpt_path": earlier.settings["ckpt_path"]})
        context = self._context(phase, command=phase.command, restart=restart, must_save=count > 1)
        weights = {}
        if follows(self._outlines, index) and (path := record.entries[index - 1].checkpoint):
            context.checkpoint, context.state = record.resolved(path), self._state
            weights = self._weights if module_of(outline)._loads("model") else {}
        self._state, self._weights = None, {}

        def begin(trainer: Trainer) -> None:
            context.identity = entry.identity = trainer.strategy.broadcast(entry.identity)
            record.put(index, entry)

        boundaries = Boundaries((index, restart), begin)
        trainer = self._backend.next_trainer(phase, [boundaries])
        module = self._build(phase, Heir(phase, trainer, weights, from_file=False))
        module._begin_phase(context, [path for path in [self._given_checkpoint(phase)] if path])
        with boundaries.deferring_sigterm(trainer, phase):
            phase.builder.call(trainer, module, phase.builder.build_data(), ckpt_path=None)
            self._state, saved = module._end_phase()
            self._weights = dict(module.state_dict())
            entry.checkpoint, entry.finished = record.shortened(saved) if saved else None, True
            record.write()

    def _build(self, phase: Phase, heir: Heir) -> ModelZooModule:
        # A rerun builds the module whole. New layers, and what is drawn afterwards, must not depend on the way.
        module = heir.build(hollow_only_if_all_fit=True)
        heir.release()
        freeze(module, phase.own.get("freeze", ()))
        return cast(ModelZooModule, module)


def _is_defining(key: str) -> bool:
    section, _, argument, *_ = [*key.split("."), "", ""]
    if section == "data":
        return argument not in ("val", "test", "predict") and not is_circumstance(key)
    return key == "ckpt_path" or (section == "model" and argument in _DEFINING)
