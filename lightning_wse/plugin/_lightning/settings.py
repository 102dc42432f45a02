"""What hooks switch during a run and no `state_dict` holds, such as which layers are frozen."""

from collections.abc import Iterator, Mapping
from typing import Any

import lightning.pytorch as pl


class Settings:
    """Only changes since training began are kept, so a script that now starts with other settings has its way."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self._trainer = trainer
        self._initial: dict[tuple[str, str], Any] = {}
        self._settled: dict[tuple[str, str], Any] = {}

    def _slots(self) -> Iterator[tuple[tuple[str, str], Any]]:
        yield ("", "accumulate_grad_batches"), self._trainer
        for name, module in self._trainer.lightning_module.named_modules():
            yield (name, "training"), module
            if "track_running_stats" in vars(module):
                yield (name, "track_running_stats"), module
            for key, parameter in module._parameters.items():
                if parameter is not None:
                    yield (f"{name}.{key}", "requires_grad"), parameter

    def _now(self) -> dict[tuple[str, str], Any]:
        toggled = self._trainer.lightning_module._param_requires_grad_state
        untoggled = {id(parameter): value for parameter, value in toggled.items()}
        return {slot: untoggled.get(id(owner), getattr(owner, slot[1])) for slot, owner in self._slots()}

    def begin(self, changes: Mapping[tuple[str, str], Any]) -> None:
        self._initial = self._initial or self._now()
        for slot, owner in self._slots():
            if slot in changes:
                setattr(owner, slot[1], changes[slot])
        self._settled = self._now()

    def changes(self, *, in_hook: bool) -> dict[tuple[str, str], Any]:
        now = self._now()
        if not in_hook:
            self._settled = now
        elif self._trainer.validating or not self._trainer.lightning_module.training:
            # Whoever put the whole model in eval mode is about to undo that.
            now |= {slot: value for slot, value in self._settled.items() if slot[1] == "training"}
        return {slot: value for slot, value in now.items() if value != self._initial.get(slot, value)}
