"""Logs the norms of the weights and of the gradients."""

import re
from collections.abc import Callable
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from lightning_wse.callbacks._base import Callback, Outputs
from lightning_wse.callbacks._norms import root_of, squares, streaming_engine
from lightning_wse.callbacks._view import TrainerView

_LAYER = re.compile(r".*layers\.(\d+)\.")
_WEIGHTS = "model_wise_params_norm"


class ComputeNorm(Callback):
    """Logs `model_wise_params_norm`, `model_wise_grad_norm` and `per_layer_grad_norm/layer_<N>`.

    The first covers the trainable weights before the backward pass. The others are unscaled, and taken before clipping.
    """

    def __init__(self) -> None:
        self._measuring = False
        self._sums: dict[str, list[Callable[[], float]]] = {}

    def on_train_batch_start(self, trainer: TrainerView, model: Module, batch: Any, batch_idx: int) -> None:
        self._measuring = trainer.is_log_step and trainer.should_run_optimizer_step and trainer._is_global_zero
        if self._measuring and (engine := streaming_engine(trainer)) is not None:
            engine.norms.expect_weights(self, [each for each in model.parameters() if each.requires_grad])

    def on_before_backward(self, trainer: TrainerView, model: Module, outputs: Outputs) -> None:
        if not self._measuring:
            return
        engine = streaming_engine(trainer)
        if _WEIGHTS not in self._sums:
            # Another rank's update of a shared weight comes without notice.
            alone = engine is not None and engine.replica is None
            self._sums[_WEIGHTS] = squares(trainer, [each for each in model.parameters() if each.requires_grad], alone)
        if engine is not None:
            engine.norms.expect_gradients(self)

    def on_before_optimizer_step(self, trainer: TrainerView, model: Module, optimizer: Optimizer) -> None:
        if not self._measuring:
            return
        # Another optimizer's gradients may be old, or not unscaled yet.
        own = {id(each) for group in optimizer.param_groups for each in group["params"]}
        named = {
            name: each.grad for name, each in model.named_parameters() if each.grad is not None and id(each) in own
        }
        for name, total in zip(named, squares(trainer, list(named.values()), may_wait=True), strict=True):
            self._sums.setdefault("model_wise_grad_norm", []).append(total)
            if layer := _LAYER.match(name):
                self._sums.setdefault(f"per_layer_grad_norm/layer_{layer[1]}", []).append(total)

    def on_train_batch_end(
        self, trainer: TrainerView, model: Module, outputs: Outputs, batch: Any, batch_idx: int
    ) -> None:
        # Not sooner: the update has by now brought in whatever was too large to stay resident before.
        norms = {tag: root_of(sums) for tag, sums in self._sums.items()}
        self._stop(trainer)
        trainer.log_metrics(**norms)

    def on_train_exception(self, trainer: TrainerView, exception: BaseException) -> None:
        self._stop(trainer)

    def _stop(self, trainer: TrainerView) -> None:
        self._measuring, self._sums = False, {}
        if (engine := streaming_engine(trainer)) is not None:
            engine.norms.release(self)
