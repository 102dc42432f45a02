"""Model Zoo's hooks inside a step. Lightning's callbacks have no call there, or cannot change what is computed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_wse import _summaries
from lightning_wse.callbacks._outputs import as_outputs, as_result
from lightning_wse.callbacks._plain_view import PlainView
from lightning_wse.plugin._patching import swapped


class Steps:
    """Each method stands in for the one of the same name, which it is given first."""

    def __init__(self, view: PlainView) -> None:
        self._view = view
        # The optimizer whose gradients Lightning is clearing.
        self.zeroed: Any = None

    def step(self, step: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """`training_step` and `validation_step` are what a Model Zoo model's forward pass is: batch in, loss out."""
        view, current = self._view, self._view.batch
        if current is None or not given:
            return step(*given, **named)
        batch, args, kwargs = given[0], [given[0]], dict(named)
        view.call("on_before_forward", view.model, batch, args, kwargs)
        summaries: dict[str, Tensor] = {}
        with _summaries.collecting(summaries.__setitem__ if view.is_log_step else None):
            result = step(*args, *given[1:], **kwargs)
        view.log_metrics(**summaries)
        outputs = as_outputs(result)
        if current.training and not view.model.automatic_optimization:
            current.outputs = (current.outputs or {}) | outputs
            return result
        current.outputs = outputs
        view.call("on_after_forward", view.model, outputs, batch)
        return as_result(outputs, result)

    def backward(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        view, current = self._view, self._view.batch
        if current is None:
            return backward(loss, *args, **kwargs)
        self.after_zero_grad()
        if current.outputs is None or not view.model.automatic_optimization:
            current.outputs = {"loss": loss}
        before = current.outputs["loss"]
        view.call("on_before_backward", view.model, current.outputs)
        if current.outputs["loss"] is not before:
            loss = current.outputs["loss"] * current.share / view.lightning.accumulate_grad_batches
        return backward(loss, *args, **kwargs)

    def after_zero_grad(self) -> None:
        optimizer, self.zeroed = self.zeroed, None
        if optimizer is not None:
            self._view.call("on_after_optimizer_zero_grad", self._view.model, optimizer)

    def optimizer_step(self, step: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        view = self._view
        result = step(optimizer, *args, **kwargs)
        if view.batch is not None and view.batch.steps:
            view.call("on_after_optimizer_step", view.model, optimizer)
        return result

    def update_lr_schedulers(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        view, model = self._view, self._view.model
        step = model.lr_scheduler_step

        def with_hooks(scheduler: Any, metric: Any) -> None:
            view.call("on_before_scheduler_step", model, scheduler.optimizer, scheduler)
            step(scheduler, metric)
            view.call("on_after_scheduler_step", model, scheduler.optimizer, scheduler)

        # Only for this moment, so that the module can be copied and pickled at any other.
        with swapped(model, lr_scheduler_step=with_hooks):
            update(*args, **kwargs)
