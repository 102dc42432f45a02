"""Runs the phases of a module that keeps its own checkpoints, limits and logs, as Model Zoo's adapter does."""

import contextlib
import os
import uuid
from collections.abc import Sequence
from typing import Any, cast

from lightning.pytorch import Trainer

from lightning_wse.recipe import _self_managed_progress as progress
from lightning_wse.recipe._backend import Backend, Boundaries, lock
from lightning_wse.recipe._exports import check_exports, tell_of_absent_exports
from lightning_wse.recipe._freezing import freeze
from lightning_wse.recipe._outline import Outline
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
from lightning_wse.recipe._settings import Flat
from lightning_wse.recipe._weights import Heir
from lightning_wse.trainer import ModelZooModule
from lightning_wse.trainer._phase import PhaseContext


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
        for outline in self._outlines:
            phase = outline.phase
            with phase.placing_errors():
                trainer = self._backend.next_trainer(phase)
                module = cast(ModelZooModule, phase.builder.build_model(trainer))
                own = phase.own.get("ckpt_path") or (_last_of_several(outline) if command == "validate" else None)
                module._begin_phase(self._context(phase, command=command), ckpt_paths or ([own] if own else []))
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
            settings = [self._settings(each) for each in self._outlines]
            start, restart = progress.first_to_run(self._outlines, settings, self._records)
            for outline in self._outlines[:start]:
                tell_of_absent_exports(outline, self._records[outline.phase.index])
            remaining = self._outlines[start:]
            # An interrupted phase may no longer need what it started from, and says so itself if it does.
            named = [None if restart and each is remaining[0] else self._named_checkpoint(each) for each in remaining]
            check_files(remaining, named)
            check_exports(remaining)
            lock(stack, records if writes else ())
            for outline in remaining:
                with outline.phase.placing_errors():
                    self._run_phase(outline, restart=restart and outline is remaining[0])

    def _given_checkpoint(self, phase: Phase) -> str | None:
        return phase.own.get("ckpt_path") or (None if phase.index else self._recipe.ckpt_path)

    def _named_checkpoint(self, outline: Outline) -> str | None:
        return self._given_checkpoint(outline.phase) or module_of(outline)._named_checkpoint

    def _settings(self, outline: Outline) -> Flat:
        return progress.settings_of(outline, self._named_checkpoint(outline))

    def _run_phase(self, outline: Outline, *, restart: bool) -> None:
        phase, count = outline.phase, len(self._outlines)
        index, record = phase.index, self._records[phase.index]
        if count > 1:
            notify(f"{phase.label} of {count}: {phase.command}")
        entry = Entry(f"{progress.lineage(self._records, index)}-{uuid.uuid4().hex}", self._settings(outline))
        if restart:
            entry = progress.resumed(record.entries[index], entry.settings)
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


def _last_of_several(outline: Outline) -> str | None:
    """The highest step is not the newest checkpoint if a later phase counted from 0."""
    record = Record(outline.folder, writes=False).read()
    if len(record.entries) < 2 or not module_of(outline)._autoloads:
        return None
    path = record.entries[max(record.entries)].checkpoint
    return record.resolved(path) if path and os.path.isfile(record.resolved(path)) else None
