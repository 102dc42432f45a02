"""The base of the callbacks that are arguments of `lightning_wse.Trainer` itself."""

from typing import Any

from lightning_wse.callbacks._base import Callback


class Machinery(Callback):
    def setup(self, trainer: Any) -> None:
        if not any(self is each for each in getattr(trainer, "_machinery", ())):
            raise ValueError(
                f"{type(self).__name__} does nothing among `callbacks`. It is an argument of lightning_wse.Trainer: "
                "`loop`, `checkpoint`, `logging` or `precision`. Lightning's Trainer has settings of its own for this."
            )


def check_counts(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (isinstance(count, bool) or not isinstance(count, int) or count < least):
            raise ValueError(f"{name} must be an integer of at least {least}, not {count!r}.")
