"""Compares a Model Zoo recipe with the records of its run, to find where and how a rerun goes on."""

import collections
import json
import math
import os
import re
from collections.abc import Sequence

from lightning_wse.recipe import _progress
from lightning_wse.recipe._outline import Outline
from lightning_wse.recipe._record import Entry, Record
from lightning_wse.recipe._self_managed_check import module_of
from lightning_wse.recipe._settings import Flat, changed_keys, digest, flat_settings, is_circumstance

_CALLBACKS = "model.init_args.callbacks."
_STARTS_FROM = f"{_CALLBACKS}LoadCheckpointStates."
_AUTOLOAD = "model.init_args.checkpoint.init_args.autoload_last_checkpoint"
_LIMITS = tuple(f"model.init_args.loop.init_args.{name}" for name in ("num_steps", "max_steps", "num_epochs"))
_SHAPING = ("Lora", "SelectiveGrad", "LoadCheckpointStates")
# A rerun with another value of one of these is a new run, and not the old one going on.
_DEFINING = re.compile(
    rf"ckpt_path|model\.init_args\.(model|optimizer|schedulers|seed|callbacks\.({'|'.join(_SHAPING)}))\b"
    r"|data\.(?!init_args\.(val|test|predict)\b|.*batch_size$)"
)
_REPORTING = re.compile(
    r"model\.init_args\.(checkpoint\b|loop\.init_args\.eval_)|data\.init_args\.(val|test|predict)\b"
)


def settings_of(outline: Outline, ckpt_path: str | None) -> Flat:
    """The callbacks that shape training go by name, since their place in the list means nothing."""
    flat = flat_settings(outline.phase, ckpt_path)
    names: dict[str, str] = {}
    seen: collections.Counter[str] = collections.Counter()
    for key, value in flat.items():
        listed = re.fullmatch(rf"({re.escape(_CALLBACKS)}\d+\.)class_path", key)
        if listed and (name := json.loads(value).rpartition(".")[2]) in _SHAPING:
            names[listed[1]] = f"{_CALLBACKS}{name}." + f"{seen[name]}." * bool(seen[name])
            seen[name] += 1

    def renamed(key: str) -> str:
        return next((new + key.removeprefix(old) for old, new in names.items() if key.startswith(old)), key)

    return {renamed(key): value for key, value in flat.items() if not key.startswith("model.init_args.ckpt_path")}


def resumed(earlier: Entry, now: Flat) -> Entry:
    """A rerun need not repeat what the run started from, so the record keeps that."""
    start = {key: value for key, value in earlier.settings.items() if key.startswith(("ckpt_path", _STARTS_FROM))}
    return Entry(earlier.identity, now | start)


def lineage(records: Sequence[Record], index: int) -> str:
    """A phase that follows a new one is new too."""
    before = records[index - 1].entries.get(index - 1) if index else None
    return digest(before and before.identity)


def first_to_run(outlines: Sequence[Outline], settings: Sequence[Flat], records: Sequence[Record]) -> tuple[int, bool]:
    """The phase's index, and whether it goes on from its own checkpoints."""
    for index, (outline, now, record) in enumerate(zip(outlines, settings, records, strict=True)):
        phase, entry = outline.phase, _begun(records, index)
        if entry is None:
            return index, False
        changed = _changed(entry.settings, now)
        edits = [key for key in changed if _is_edit(key)]
        built_on = entry.finished and _begun(records, index + 1) is not None
        if built_on and edits and "ckpt_path" not in edits:
            _progress.refuse_edit(phase, edits, entry.settings, now, record)
        if edits and not _goes_on(outline, entry, now, edits):
            keys = _progress.listed(phase, edits)
            phase.notify(f"{keys} changed since this phase {'finished' if entry.finished else 'began'}: it runs anew.")
            return index, False
        kept = entry.checkpoint is not None and os.path.isfile(record.resolved(entry.checkpoint))
        if edits or not (built_on or (entry.finished and kept)):
            return index, True
        _progress.skip(phase, changed)
    return len(outlines), False


def _begun(records: Sequence[Record], index: int) -> Entry | None:
    entry = records[index].entries.get(index) if index < len(records) else None
    return entry if entry and entry.identity.partition("-")[0] == lineage(records, index) else None


def _changed(before: Flat, now: Flat) -> list[str]:
    filters = any(key.startswith(_STARTS_FROM) for key in now)
    changed = [key for key in changed_keys(before, now) if filters or not key.startswith(_STARTS_FROM)]
    same_autoload = before.get(_AUTOLOAD, "true") == now.get(_AUTOLOAD, "true")
    return [key for key in changed if not (key == _AUTOLOAD and same_autoload)]


def _is_edit(key: str) -> bool:
    if key == _AUTOLOAD or (key.startswith(_CALLBACKS) and _DEFINING.match(key)):
        return True
    return not (is_circumstance(key) or _REPORTING.match(key))


def _goes_on(outline: Outline, entry: Entry, now: Flat, edits: Sequence[str]) -> bool:
    if any(map(_DEFINING.match, edits)):
        return False
    if not entry.finished:
        return True
    limits = [(_limit(entry.settings, key), _limit(now, key)) for key in edits if key in _LIMITS]
    raised = bool(limits) and all(new > old for old, new in limits)
    return raised and (module_of(outline)._autoloads or len(limits) == len(edits))


def _limit(settings: Flat, key: str) -> float:
    return json.loads(settings.get(key, "null")) or math.inf
