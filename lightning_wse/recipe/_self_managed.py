"""Runs the phases of a module that keeps its own checkpoints, limits and logs, as Model Zoo's adapter does."""

import contextlib
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule

from lightning_wse.recipe import _progress
from lightning_wse.recipe._backend import Backend, Boundaries, lock
from lightning_wse.recipe._check import Outline, freeze
from lightning_wse.recipe._phase import Phase, notify
from lightning_wse.recipe._recipe import Recipe
from lightning_wse.recipe._record import Entry, Record
from lightning_wse.recipe._settings import changed_keys, digest, flat_settings, is_circumstance
from lightning_wse.recipe._weights import Heir


class SelfManagedRun:
    def __init__(self, recipe: Recipe, outlines: Sequence[Outline]) -> None:
        self._recipe = recipe
        self._outlines = outlines
        self._config = recipe.dump()
        self._backend = Backend()
        self._identities: list[str] = []
        for each in outlines:
            settings = each.phase.builder.settings
            arguments = settings["model"].get("init_args", {})
            defining = {key: arguments.get(key) for key in each.model._identity_keys}  # type: ignore[union-attr]
            # A phase that follows a new one is new too.
            self._identities.append(digest([self._identities[-1:], defining, _samples(settings.get("data"))]))
        # What the last phase of this process left.
        self._state: Any = None
        self._weights: dict[str, Any] = {}

    def evaluate(self, command: str, ckpt_path: str | None) -> None:
        for outline in self._outlines:
            outline.check_data()
        for outline in self._outlines:
            phase = outline.phase
            with phase.placing_errors():
                self._evaluate(phase, command, ckpt_path or phase.own.get("ckpt_path"))

    def _evaluate(self, phase: Phase, command: str, ckpt_path: str | None) -> None:
        trainer = self._backend.next_trainer(phase)
        model: Any = phase.builder.build_model(trainer)
        data = phase.builder.build_data()
        self._begin(
            model, phase, ckpt_path, command=command, state=None, checkpoint=None, restart=False, must_save=False
        )
        phase.builder.call(trainer, model, data, ckpt_path=None)
        model._end_phase()

    def _begin(self, model: Any, phase: Phase, ckpt_path: str | None, **options: Any) -> None:
        given = {"ckpt_path": ckpt_path} if ckpt_path else {}
        model._begin_phase(self._identities[phase.index], config=self._config, **options, **given)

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
            for outline in self._outlines[start:]:
                outline.check_data()
            lock(stack, records if writes else ())
            for outline in self._outlines[start:]:
                with outline.phase.placing_errors():
                    self._run_phase(outline.phase, is_first=outline.phase.index == start)

    def _ckpt_path(self, phase: Phase) -> str | None:
        return phase.own.get("ckpt_path") or (None if phase.index else self._recipe.ckpt_path)

    def _earlier_entry(self, index: int) -> Entry | None:
        entry = self._records[index].entries.get(index) if index < len(self._records) else None
        return entry if entry and entry.identity == self._identities[index] else None

    def _first_to_run(self) -> int:
        for index, outline in enumerate(self._outlines):
            phase, entry = outline.phase, self._earlier_entry(index)
            if entry is None or not entry.finished:
                return index
            now = flat_settings(phase, self._ckpt_path(phase))
            changed = changed_keys(entry.settings, now)
            if changed and self._earlier_entry(index + 1) is None:
                return index
            if edits := [key for key in changed if not is_circumstance(key)]:
                _progress.refuse_edit(phase, edits, entry.settings, now, self._records[index])
            _progress.skip(phase, changed)
        return len(self._outlines)

    def _run_phase(self, phase: Phase, is_first: bool) -> None:
        index, record, count = phase.index, self._records[phase.index], len(self._outlines)
        if count > 1:
            notify(f"{phase.label} of {count}: {phase.command}")
        restart = is_first and self._earlier_entry(index) is not None
        before = self._earlier_entry(index - 1) if index and phase.carry else None
        checkpoint = self._records[index - 1].resolved(before.checkpoint) if before and before.checkpoint else None
        state, weights = self._state if phase.carry else None, self._weights if "model" in phase.carry else {}
        self._state, self._weights = None, {}
        entry = Entry(self._identities[index], flat_settings(phase, self._ckpt_path(phase)))
        boundaries = Boundaries((index, restart), lambda _: record.put(index, entry))
        trainer = self._backend.next_trainer(phase, [boundaries])
        model: Any = self._build(phase, Heir(phase, trainer, weights, from_file=False))
        data = phase.builder.build_data()
        options = {"checkpoint": checkpoint, "restart": restart, "must_save": count > 1, "command": phase.command}
        self._begin(model, phase, self._ckpt_path(phase), state=state, **options)
        del state
        with boundaries.deferring_sigterm(trainer, phase):
            phase.builder.call(trainer, model, data, ckpt_path=None)
            self._state, path = model._end_phase()
            self._weights = dict(model.state_dict())
            entry.checkpoint, entry.finished = record.shortened(path) if path else None, True
            record.write()

    def _build(self, phase: Phase, heir: Heir) -> LightningModule:
        # A rerun builds the module whole. New layers, and what is drawn afterwards, must not depend on the way.
        model = heir.build(hollow_only_if_all_fit=True)
        heir.release()
        if phase.index and phase.carry:
            phase.builder.seed(phase.index)
        freeze(model, phase.own.get("freeze", ()))
        return model


def _samples(data: Any) -> Any:
    """The data section without what only sets how fast it is read."""
    if isinstance(data, dict):
        return {key: _samples(each) for key, each in data.items() if not is_circumstance(f"data.{key}")}
    return list(map(_samples, data)) if isinstance(data, list) else data
