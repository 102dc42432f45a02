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
