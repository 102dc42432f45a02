"""Translates a whole Model Zoo file: one trainer, a list of them, or the legacy form."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from lightning_wse.recipe._errors import UsageError, describe_mistake
from lightning_wse.recipe._limits import MAX_PHASES
from lightning_wse.recipe._modelzoo import _legacy, _spelling
from lightning_wse.recipe._modelzoo._flags import Flags
from lightning_wse.recipe._modelzoo._phase import COMMANDS, Phase
from lightning_wse.recipe._modelzoo._runconfig import apply_runconfig
from lightning_wse.recipe._modelzoo._sections import Section, put, required, section


@dataclasses.dataclass(frozen=True)
class Translation:
    config: Section
    # Each phase as a Model Zoo file of one trainer, with the flags applied.
    params: list[Section]
    # The settings that have no effect.
    notices: list[str]
    # The keys of other commands that `config` does not hold.
    left_out: list[str]
    check_only: bool
    spell: Callable[[str], str]


def recognizes(document: Section) -> bool:
    trainer = document.get("trainer")
    has_sections = isinstance(trainer, dict) and bool(trainer.keys() & {"init", *COMMANDS})
    return (
        has_sections or isinstance(trainer, list) or bool(document.keys() & {"runconfig", "train_input", "eval_input"})
    )


def translate(document: Section, command: str | None, flags: Flags) -> Translation:
    if command not in (None, *COMMANDS):
        raise UsageError(f"a Model Zoo file has no `{command}`. Use fit, validate or validate_all.")
    is_legacy, is_list = "trainer" not in document, isinstance(document.get("trainer"), list)
    spell_file = _spelling.as_legacy if is_legacy else str
    section(document, "", _legacy.KEYS if is_legacy else ("trainer", "runconfig"))
    items = document["trainer"] if is_list else [document]
    if not 0 < len(items) <= MAX_PHASES:
        raise UsageError(f"trainer: expected from 1 to {MAX_PHASES} phases, and this list has {len(items)}.")
    phases, params, notices = [], [], []
    for index, item in enumerate(items):
        try:
            if is_list:
                item = section(item, "", ("trainer",))
            trainer = _legacy.as_trainer(item) if is_legacy else section(required(item, "trainer", ""), "trainer")
            notices += apply_runconfig(trainer, copy.deepcopy(document.get("runconfig")))
            _apply_flags(trainer, flags, follows=index > 0 and command in ("fit", None))
            params.append({"trainer": copy.deepcopy(trainer)})
            phases.append(Phase(trainer, command))
        except Exception as error:
            if (message := describe_mistake(error)) is None:
                raise
            raise UsageError(f"phase {index + 1}: " * is_list + spell_file(message)) from error
    config = phases[0].config
    if is_list:
        config = config | {"phases": [{}, *({"inherit": False, **each.config} for each in phases[1:])]}
    return Translation(
        config=config,
        params=params,
        notices=notices + [notice for each in phases for notice in each.notices],
        left_out=list(dict.fromkeys(key for each in phases for key in each.left_out)),
        check_only=any(each.backend.checks_only for each in phases),
        spell=lambda message: spell_file(_spelling.as_trainer(message, phases[0].command)),
    )


def _apply_flags(trainer: Section, flags: Flags, *, follows: bool) -> None:
    typed: dict[str, Any] = dict(flags.runconfig)
    # If every phase started from that checkpoint, each would throw away the training before it.
    if follows and typed.pop("checkpoint_path", None):
        typed.pop("load_checkpoint_states", None)
    apply_runconfig(trainer, typed)
    for path, value in flags.overrides.items():
        put(trainer, path, copy.deepcopy(value))
