"""Compares a recipe with the record of its run, to find the phase to go on from."""

from collections.abc import Sequence

from lightning_wse.recipe._errors import UsageError
from lightning_wse.recipe._phase import Phase
from lightning_wse.recipe._record import Record
from lightning_wse.recipe._settings import Flat, changed_keys, is_circumstance, is_limit, is_raised


def first_to_run(phases: Sequence[Phase], settings: Sequence[Flat], record: Record) -> int:
    """The number of phases if all have finished."""
    fits = [index for index, entry in record.entries.items() if entry.settings["command"] == '"fit"']
    last_fit = max(fits, default=-1)
    for phase, now in zip(phases, settings, strict=True):
        entry = record.entries.get(phase.index)
        if entry is None or not entry.finished:
            return phase.index
        changed = changed_keys(entry.settings, now)
        edits = [key for key in changed if not is_circumstance(key) and (phase.command == "fit" or not is_limit(key))]
        raised = all(map(is_limit, edits)) and any(is_raised(key, entry.settings, now) for key in edits)
        # Nothing has been trained on top of these.
        if (edits and phase.index > last_fit) or (raised and phase.index == last_fit):
            return phase.index
        if edits:
            refuse_edit(phase, edits, entry.settings, now, record)
        skip(phase, [key for key in changed if not is_limit(key)])
    return len(phases)


def skip(phase: Phase, changed: Sequence[str]) -> None:
    note = f", although {listed(phase, changed)} changed since" if changed else ""
    phase.notify(f"finished earlier, so it is skipped{note}.")


def refuse_edit(phase: Phase, edits: Sequence[str], before: Flat, now: Flat, record: Record) -> None:
    key = next((each for each in edits if each in before and each in now), edits[0])
    with phase.placing_errors():
        raise UsageError(
            f"{key}: this phase has finished with {before.get(key, 'no such key'):.80}, and the recipe now has "
            f"{now.get(key, 'none'):.80}. Only the limits of the last phase that ran can be raised "
            f"(--phases.PHASE.KEY=VALUE sets one phase). Undo the edit, put it in a new phase, or start again with "
            f"another folder or without {record.path}."
        )


def listed(phase: Phase, keys: Sequence[str]) -> str:
    """As the user's file spells them."""
    return ", ".join(phase.spell(f"{key}: ").removesuffix(": ") for key in keys[:3]) + (
        f" and {len(keys) - 3} more" if len(keys) > 3 else ""
    )
