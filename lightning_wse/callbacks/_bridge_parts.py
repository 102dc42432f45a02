"""Runs a LightningModule's steps on micro-batches."""

import contextlib
from collections.abc import Callable
from typing import Any

from lightning_wse.callbacks._base import Outputs
from lightning_wse.callbacks._equal_micro_batches import weighs_equally
from lightning_wse.callbacks._flags import Flags
from lightning_wse.callbacks._micro_batches import MicroBatches
from lightning_wse.callbacks._outputs import as_outputs
from lightning_wse.callbacks._parts import Part, detached, joined, split
from lightning_wse.callbacks._plain_view import PlainView
from lightning_wse.plugin._lightning.parts import JoinedLogs, RunPart
from lightning_wse.plugin._patching import swapped


class Parts:
    def __init__(self, view: PlainView) -> None:
        self._view = view
        # The validation of an average hides the other callbacks, and must be split all the same.
        self._training, self._validation = MicroBatches("fit"), MicroBatches("validate", view.get_callbacks(Flags))

    def train(self, batch: Any, run: RunPart) -> Outputs:
        view = self._view
        with self._training.sized(view, batch) as size:
            if size is None:
                return run(batch, 1.0, True, True)
            return self._in_parts(split(view.model, batch, size, weighs_equally(view, "fit")), "training_step", run)

    def validation_step(self, step: Callable[..., Any], batch: Any, *rest: Any) -> Any:
        view, results = self._view, []

        def run(part: Any, *_: Any) -> Outputs:
            results.append(step(part, *rest))
            return as_outputs(results[-1])

        with self._validation.sized(view, batch) as size:
            if size is None:
                return step(batch, *rest)
            self._in_parts(parts := split(view.model, batch, size), "validation_step", run)
        return joined(results, parts)

    def _in_parts(self, parts: list[Part], step: str, run: RunPart) -> Outputs:
        current, outputs, hooked = self._view.batch, [], []
        with JoinedLogs(self._view.model, step) as logs:
            for part in parts:
                is_last, logs.share = part is parts[-1], part.share
                # To the hooks, the parts are like the batches of an accumulation.
                scope = current and swapped(current, share=part.share, steps=current.steps and is_last, outputs=None)
                with scope or contextlib.nullcontext():
                    outputs.append(detached(run(part.batch, part.share, part is parts[0], is_last)))
                    hooked.append(detached((current and current.outputs) or {}))
        if current is not None:
            current.outputs = joined(hooked, parts)
        return dict(joined(outputs, parts))
