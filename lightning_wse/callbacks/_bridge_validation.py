"""Splits Lightning's one validation over all loaders into Model Zoo's one for each."""

from contextlib import ExitStack
from typing import Any

import torch

from lightning_wse.callbacks._outputs import as_outputs
from lightning_wse.callbacks._plain_view import Batch, PlainView, Turn
from lightning_wse.plugin._lightning import progress
from lightning_wse.plugin._patching import evaluating


class Validation:
    def __init__(self, view: PlainView) -> None:
        self._view = view
        self.stacks = self._one, self._all = ExitStack(), ExitStack()
        self.reset()

    def reset(self) -> None:
        self.running = False
        self._loader: int | None = None
        self._count = 0
        self._ran_last = False

    def on_validation_start(self) -> None:
        self._enter(progress.validation_loaders(self._view.lightning))

    def _enter(self, loaders: list[Any]) -> None:
        view = self._view
        view.batch, view._val_dataloaders, self.running = None, loaders, True
        view.call("on_enter_validate_all", self._all, loaders, view.loop)

    def _switch_to(self, index: int) -> None:
        view = self._view
        self.on_validation_epoch_end()
        self._one.close()
        self._loader, loader = index, view._val_dataloaders[index]
        self._one.enter_context(view.name_scope(f"validate_{index}"))
        view.call("on_enter_validate", self._one, loader, view.loop)
        view.call("on_validate_start", view.model, loader, view.loop)

    def on_validation_batch_start(self, turn: Turn, batch: Any, index: int, loader: int = 0) -> None:
        trainer = self._view.lightning
        if turn.first:
            if first := loader != self._loader:
                self._switch_to(loader)
            final = index + 1 == trainer.num_val_batches[loader] or progress.last_validation_batch(trainer)
            self._view.batch = Batch(False, index, first, final)
        turn.call("on_validate_batch_start", batch, index)

    def on_validation_batch_end(self, turn: Turn, result: Any, batch: Any, index: int, loader: int = 0) -> None:
        current = self._view.batch
        assert current is not None
        if current.outputs is None:
            current.outputs = as_outputs(result)
        turn.call("on_validate_batch_end", current.outputs, batch, index)
        if turn.last:
            self._view.batch = None

    def on_validation_epoch_end(self) -> None:
        """Early enough for every monitor. The stack stays open while the module computes its own results."""
        loader, self._loader = self._loader, None
        if loader is not None:
            self._view.call("on_validate_end", self._view.model, self._view.loop)

    def on_validation_end(self) -> None:
        trainer = self._view.lightning
        self._one.close()
        self._leave(is_last=trainer.state.fn != "fit" or self._view.ends_fit(trainer.global_step))

    def _leave(self, is_last: bool) -> None:
        view = self._view
        for callback in view.validation_callbacks:
            callback.run_validation(view, self._count if view.lightning.state.fn == "fit" else None, is_last)
        self._count, self._ran_last, self.running = self._count + 1, is_last, False
        self._all.close()

    def finish_fit(self) -> None:
        """A validation callback sees the final weights, even if Lightning does not validate them."""
        if self._view.validation_callbacks and not self._ran_last:
            self._all.enter_context(evaluating(self._view.model))
            self._enter([])
            with torch.no_grad():
                self._leave(is_last=True)
