"""One phase of a recipe: its own keys, and its complete config."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from lightning_wse._checks import nearest
from lightning_wse.recipe._builder import TRAINER_COMMANDS, Builder
from lightning_wse.recipe._errors import UsageError, placed

CARRIED = ("model", "optimizer", "schedulers", "grad_scaler", "dataloader", "global_step")
_CARRIED_BY_DEFAULT = ("model", "optimizer", "grad_scaler", "dataloader")
OWN_KEYS = ("name", "command", "ckpt_path", "freeze", "carry", "inherit")


@dataclasses.dataclass(frozen=True)
class Phase:
    index: int
    own: dict[str, Any]
    builder: Builder
    place: str  # The file and the phase, for messages.
    spell: Callable[[str], str]

    @property
    def label(self) -> str:
        return label_of(self.index, self.own)

    @property
    def command(self) -> str:
        return self.builder.command

    @property
    def carry(self) -> frozenset[str]:
        return frozenset(self.own.get("carry", _CARRIED_BY_DEFAULT))

    @property
    def carries_last_weights(self) -> bool:
        """Those of the last fit, for a phase that follows one."""
        return "model" in self.carry and self.own.get("ckpt_path", "last") in ("last", "best")

    @property
    def keeps_own_checkpoints(self) -> bool:
        return hasattr(self.builder.module_class, "_begin_phase")

    def placing_errors(self) -> contextlib.AbstractContextManager[None]:
        return placed(self.place, self.spell)

    def notify(self, message: str) -> None:
        notify(f"{self.place}: {self.spell(message)}")


@rank_zero_only
def notify(message: str) -> None:
    print(f"lightning-wse: {message}", file=sys.stderr)


def label_of(index: int, own: dict[str, Any]) -> str:
    return f"phase {index + 1}" + (f" ({own['name']})" if isinstance(own.get("name"), str) else "")


def check_own_keys(own: dict[str, Any]) -> None:
    for key, kind in {"name": str, "command": str, "ckpt_path": str, "inherit": bool}.items():
        if key in own and not isinstance(own[key], kind):
            raise UsageError(f"{key}: expected {kind.__name__}, got {own[key]!r:.80}")
    for key in own.keys() & {"freeze", "carry"}:
        if not isinstance(own[key], list) or not all(isinstance(each, str) for each in own[key]):
            raise UsageError(f"{key}: expected a list of strings, got {own[key]!r:.80}")
    _check_choice("command", own.get("command", "fit"), tuple(TRAINER_COMMANDS))
    for entry in own.get("carry", ()):
        _check_choice("carry", entry, CARRIED)


def _check_choice(key: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{key}: {value!r:.80} is not one of {', '.join(choices)}.{nearest(value, choices)}")
