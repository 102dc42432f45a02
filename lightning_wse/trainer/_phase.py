"""What a recipe tells a `ModelZooModule` about the phase that it is."""

import dataclasses
from typing import Any

from lightning_wse.trainer._state import State


@dataclasses.dataclass
class PhaseContext:
    number: int = 1
    command: str | None = None
    # Written into the phase's checkpoints, so that a rerun finds its own.
    identity: str | None = None
    # Whether an earlier run began this phase.
    restart: bool = False
    must_save: bool = False
    # The last phase's final checkpoint if this one goes on from it, and its content if that is still in memory.
    checkpoint: str | None = None
    state: State | None = None
    # The whole native recipe, and this phase as a Model Zoo file if it came from one.
    config: str | None = None
    params: dict[str, Any] | None = None
    # The recipe's settings that have no effect. None if they have been named already.
    notices: list[str] | None = dataclasses.field(default_factory=list)
