"""Logs the norms of the weights and of the gradients."""

import collections
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_wse.callbacks._base import Callback, Outputs
from lightning_wse.callbacks._norms import root_of, squares, streaming_engine
from lightning_wse.callbacks._plain_view import PlainView
from lightning_wse.callbacks._view import TrainerView
from lightning_wse.streaming._optimizer import parameters_of
from lightning_wse.streaming._torch import unscales_itself

_LAYER = re.compile(r".*layers\.(\d+)\.")


class ComputeNorm(Callback):
    """Logs `model_wise_params_norm`, `model_wise_grad_norm` and `per_layer_grad_norm/layer_<N>`.

    The first covers the trainable weights before the backward pass. The others are unscaled, and taken before clipping.
    """

    def __init__(self) -> None:
        self._measuring = False
        self._weights: list[Callable[[], float]] | None = None
        self._gradients: dict[str, Callable[[], float]] = {}
        self._scale = 1.0

    def on_train_batch_start(self, trainer: TrainerView, model: Module, batch: Any, batch_idx: int) -> None:
        self._stop(trainer)
        self._measuring = trainer.is_log_step and trainer.should_run_optimizer_step and trainer._is_global_zero
        if self._measuring and (engine := streaming_engine(trainer)) is not None:
            engine.norms.expect_weights(self, _trainable(model))

    def on_before_backward(self, trainer: TrainerView, model: Module, outputs: Outputs) -> None:
        if not self._measuring:
            return
        engine = streaming_engine(trainer)
        if self._weights is None:
            # Another rank's update of a shared weight comes without notice.
            alone = engine is not None and engine.replica is None
            self._weights = squares(trainer, _trainable(model), may_wait=alone)
        if engine is not None:
            engine.norms.expect_gradients(self)

    def on_before_optimizer_step(self, trainer: TrainerView, model: Module, optimizer: Optimizer) -> None:
        if not self._measuring:
            return
        # Another optimizer's gradients may be old, or not unscaled yet.
        own = set(map(id, parameters_of(optimizer)))
        gradients = {
            name: each.grad
            for name, each in model.named_parameters()
            if id(each) in own and each.grad is not None and name not in self._gradients
        }
        self._gradients.update(zip(gradients, squares(trainer, list(gradients.values()), may_wait=True), strict=True))
        if isinstance(trainer, PlainView) and trainer.lightning.scaler is not None and unscales_itself(optimizer):
            self._scale = trainer.lightning.scaler.get_scale()

    def on_train_batch_end(
        self, trainer: TrainerView, model: Module, outputs: Outputs, batch: Any, batch_idx: int
    ) -> None:
        groups: dict[str, list[Callable[[], float]]] = collections.defaultdict(list)
        for name, total in self._gradients.items():
            groups["model_wise_grad_norm"].append(total)
            if layer := _LAYER.match(name):
                groups[f"per_layer_grad_norm/layer_{layer[1]}"].append(total)
        # Not sooner: the update has by now brought in whatever was too large to stay resident before.
        norms = {} if self._weights is None else {"model_wise_params_norm": root_of(self._weights)}
        norms |= {tag: root_of(sums) / self._scale for tag, sums in groups.items()}
        self._stop(trainer)
        trainer.log_metrics(**norms)

    def on_train_exception(self, trainer: TrainerView, exception: BaseException) -> None:
        self._stop(trainer)

    def _stop(self, trainer: TrainerView) -> None:
        self._measuring, self._weights, self._gradients, self._scale = False, None, {}, 1.0
        if (engine := streaming_engine(trainer)) is not None:
            engine.norms.release(self)


def _trainable(model: Module) -> list[Tensor]:
    return [each for each in model.parameters() if each.requires_grad and not is_lazy(each)]
