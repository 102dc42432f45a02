"""The parts of a step, each with its hooks around it."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor
from torch.optim import Optimizer

from lightning_wse import _summaries
from lightning_wse.callbacks._base import Outputs
from lightning_wse.callbacks._equal_micro_batches import weighs_equally
from lightning_wse.callbacks._loops import GradientAccumulation
from lightning_wse.callbacks._micro_batches import MicroBatches
from lightning_wse.callbacks._outputs import as_outputs
from lightning_wse.callbacks._parts import detached, divisor_of, joined, split
from lightning_wse.callbacks._precision import Precision
from lightning_wse.callbacks._view import TrainerView, scalars_of
from lightning_wse.models._loss import NUM_TOKENS
from lightning_wse.models._zoo_model import ZooModel
from lightning_wse.models._zoo_models import DecoderModel
from lightning_wse.plugin._lightning.hooks import call_hook
from lightning_wse.plugin._patching import swapped
from lightning_wse.plugin._strategy import engine_of


@dataclasses.dataclass
class Batch:
    """The batch in hand."""

    first: bool
    final: bool
    logs: bool
    # What its metrics are recorded at.
    step: int
    loss: Tensor | None = None
    # This rank's, over the parts of the step so far.
    means: dict[str, Tensor] = dataclasses.field(default_factory=dict)


class Steps(TrainerView):
    """Inside a run these go through Lightning's strategy. Outside one they are plain PyTorch."""

    _precision: Precision
    _grad_accum: GradientAccumulation

    def __init__(self) -> None:
        super().__init__()
        self._global_step = 0
        self._running: pl.Trainer | None = None
        self._batch: Batch | None = None
        self._schedulers_advance = True
        self._micro_batches = {command: MicroBatches(command) for command in ("fit", "validate")}
        # Of the micro-batch in hand: its share of the loss, and whether others follow.
        self._share, self._parts_follow = 1.0, False

    @property
    def precision(self) -> Precision:
        return self._precision

    @property
    def grad_accum(self) -> GradientAccumulation:
        return self._grad_accum

    @property
    def global_step(self) -> int:
        """The number of optimizer steps made, those of a loaded checkpoint included."""
        return self._global_step

    @global_step.setter
    def global_step(self, step: int) -> None:
        self._global_step = step

    @property
    def should_run_optimizer_step(self) -> bool:
        """False while gradients are still accumulating."""
        return self._grad_accum.should_run_optimizer_step and not self._parts_follow

    @property
    def is_log_step(self) -> bool:
        """Whether metrics pass now. Between batches they always do."""
        return self._batch is None or self._batch.logs

    @property
    def is_first_iteration(self) -> bool:
        """Whether this is the first batch of a training segment or a validation."""
        return self._batch is not None and self._batch.first

    @property
    def is_final_iteration(self) -> bool:
        """Whether this is the last batch of a training segment or a validation."""
        return self._batch is not None and self._batch.final

    @property
    def _lightning(self) -> pl.Trainer | None:
        return self._running

    @property
    def _logging_step(self) -> int:
        return self._global_step if self._batch is None else self._batch.step

    @property
    def _step_loss(self) -> Tensor | None:
        return None if self._batch is None else self._batch.loss

    def log_metrics(self, /, **values: Any) -> None:
        """Sends the values to every logger, if this is a step that logs. Lightning's callbacks can monitor them."""
        super().log_metrics(**values)
        if self._running is not None and self.is_log_step:
            for name, value in scalars_of(values).items():
                self._running.callback_metrics["/".join([*self._scopes, name])] = torch.tensor(value)

    def _in_parts(self, step: Callable[[Any], Outputs], batch: Any, command: str) -> Outputs:
        """To the hooks, and to a subclass's step, micro-batches are like the batches of an accumulation."""
        with self._micro_batches[command].sized(self, batch, by_default=True) as size:
            if size is None:
                return step(batch)
            equally = weighs_equally(self, command)
            whole = {} if equally else self._whole_batch_arguments(batch)
            parts = split(self.model, {**batch, NUM_TOKENS: whole["num_tokens"]} if whole else batch, size, equally)
            quiet, outputs = self._batch and dataclasses.replace(self._batch, logs=False), []
            for part in parts:
                follow = part is not parts[-1]
                with swapped(self, _share=part.share, _parts_follow=follow, _batch=quiet if follow else self._batch):
                    outputs.append(detached(step(part.batch)))
            return dict(joined(outputs, parts))

    def training_step(self, batch: Any) -> Outputs:
        """One batch: forward and backward and, unless gradients are still accumulating, the update."""
        if self._batch is None:
            self._grad_accum._batches += 1
        outputs = self.forward(batch)
        self.backward(outputs)
        if self.should_run_optimizer_step:
            self.optimizer_step()
            self.optimizer_zero_grad()
            self.schedulers_step()
        return outputs

    @torch.no_grad()
    def validation_step(self, batch: Any) -> Outputs:
        return self.forward(batch)

    def forward(self, batch: Any) -> Outputs:
        """The model's result as a dict: a scalar is `loss`, a pair `loss` and `logits`, another tensor `output`."""
        args, kwargs = [batch], self._whole_batch_arguments(batch)
        self.call("on_before_forward", self.model, batch, args, kwargs)
        summaries: dict[str, Tensor] = {}
        sink = summaries.__setitem__ if self.is_log_step else None
        collecting = _summaries.collecting(sink, self._add_mean if self._batch and self.model.training else None)
        with collecting, self._precision.autocast_context_manager(), self._precision._products(self):
            outputs = as_outputs(self.model(*args, **kwargs))
        self.log_metrics(**summaries, **self._means_of_step())
        self.call("on_after_forward", self.model, outputs, batch)
        return outputs

    def _add_mean(self, name: str, mean: Tensor) -> None:
        assert self._batch is not None
        means = self._batch.means
        means[name] = means.get(name, 0) + mean * (self._share / self._grad_accum.grad_accum_steps)

    def _means_of_step(self) -> dict[str, Tensor]:
        if self._batch is None or self._running is None or not self._batch.logs:
            return {}
        return {name: self._running.strategy.reduce(mean.clone()) for name, mean in self._batch.means.items()}

    def _whole_batch_arguments(self, batch: Any) -> dict[str, Any]:
        """A mean of the ranks' means would not be the mean over the batch's tokens."""
        if (
            self._running is None
            or self._running.world_size == 1
            or not isinstance(self.model, (DecoderModel, ZooModel))
        ):
            return {}
        if (count := divisor_of(self.model, batch)) is None or NUM_TOKENS in batch:
            return {}
        return {"num_tokens": self._running.strategy.reduce(count.float())}

    def backward(self, outputs: Outputs) -> None:
        self.call("on_before_backward", self.model, outputs)
        if "loss" not in outputs:
            raise ValueError(f"The model must return a scalar loss, alone or under 'loss'. It gave {list(outputs)}.")
        batches, scaler = self._grad_accum.grad_accum_steps, self._precision.scaler
        loss = outputs["loss"] if batches == 1 else outputs["loss"] / batches
        loss = loss if self._share == 1 else loss * self._share
        loss = loss if scaler is None else scaler.scale(loss)
        if self._running is None:
            self._differentiate(loss)
        else:
            strategy = self._running.strategy
            waits = isinstance(strategy, ParallelStrategy) and not self.should_run_optimizer_step
            with strategy.block_backward_sync() if waits else contextlib.nullcontext():  # type: ignore[attr-defined]
                self._running.lightning_module.manual_backward(loss)
        self.call("on_after_backward", self.model, outputs)

    def _differentiate(self, loss: Tensor) -> None:
        with self._precision._products(self):
            loss.backward()

    def optimizer_step(self) -> None:
        """Unscales, clips and updates, and advances `global_step`."""
        self._on_host(self._update)

    def _update(self) -> None:
        optimizer = self._required_optimizer()
        if self._precision.scaler is not None:
            self._precision.scaler.unscale_(optimizer)
        self.call("on_before_optimizer_step", self.model, optimizer)
        if self._running is not None:
            call_hook(self._running, "on_before_optimizer_step", optimizer)
        self._precision.clip_gradients(self)
        self._schedulers_advance = self._precision._step(optimizer)
        self._global_step += 1
        self.call("on_after_optimizer_step", self.model, optimizer)

    def optimizer_zero_grad(self) -> None:
        optimizer = self._required_optimizer()
        self.call("on_before_optimizer_zero_grad", self.model, optimizer)
        if self._running is not None:
            call_hook(self._running, "on_before_zero_grad", optimizer)
        optimizer.zero_grad()
        self.call("on_after_optimizer_zero_grad", self.model, optimizer)

    def schedulers_step(self) -> None:
        for scheduler in self.schedulers:
            self.call("on_before_scheduler_step", self.model, self.optimizer, scheduler)
            if self._schedulers_advance:
                scheduler.step()
            self.call("on_after_scheduler_step", self.model, self.optimizer, scheduler)

    def _required_optimizer(self) -> Optimizer:
        if self.optimizer is None:
            raise ValueError("optimizer: training needs one, and none was given. Without it a Trainer only validates.")
        return self.optimizer

    def _on_host(self, work: Callable[[], None]) -> None:
        engine = engine_of(self._running and self._running.strategy)
        work() if engine is None else engine.on_host(work)

    def _loss_of_all_ranks(self, outputs: Outputs) -> Tensor | None:
        loss = outputs.get("loss")
        if not isinstance(loss, Tensor) or loss.numel() != 1 or self._running is None:
            return None
        return self._running.strategy.reduce(loss.detach().float().reshape(()).clone())
