"""Autocasting, loss scaling and gradient clipping."""

import contextlib
from typing import Any, Literal

import torch

from lightning_wse.callbacks._machinery import Machinery, check_counts
from lightning_wse.callbacks._norms import clip_grad_norm, expect_clipping
from lightning_wse.plugin._options import check_choice


class Precision(Machinery):
    """Computes in float32 and clips nothing. It is the base of `MixedPrecision`."""

    scaler: torch.amp.GradScaler | None = None

    def autocast_context_manager(self) -> contextlib.AbstractContextManager:
        """Around the forward pass."""
        return contextlib.nullcontext()

    def clip_gradients(self, trainer: Any) -> None:
        """Runs after `on_before_optimizer_step`, on unscaled gradients."""

    def _choose(self, device: torch.device, *, streams: bool) -> None:
        """Called once it is known what computes."""

    def _step(self, optimizer: torch.optim.Optimizer) -> bool:
        """Returns whether the schedulers advance."""
        optimizer.step()
        return True


class MixedPrecision(Precision):
    """Runs the forward pass in 16 bits. Weights and optimizer state stay in float32.

    Args:
        enabled: False computes in float32. Clipping still applies.
        fp16_type: `cbfloat16` computes in bfloat16, and so does `float16` on the CPU backend.
        precision_opt_level: A setting of the wafer's compiler. It has no effect.
        loss_scaling_factor: A fixed number, or `dynamic`. Only float16 scales its loss.
        initial_loss_scale: Where dynamic scaling starts: by default 2^15 on the CSX backend, and otherwise 2^16.
        steps_per_increase: The scale doubles after this many steps without an overflow.
        min_loss_scale: The least dynamic scale.
        max_loss_scale: The greatest dynamic scale.
        max_gradient_norm: Clips the norm of all gradients together.
        max_gradient_value: Clips each element.
        log_loss_scale: Logs `loss_scale`, if the loss is scaled.
    """

    def __init__(
        self,
        enabled: bool = True,
        fp16_type: Literal["float16", "bfloat16", "cbfloat16"] = "bfloat16",
        precision_opt_level: Literal[0, 1, 2] | None = None,
        loss_scaling_factor: float | Literal["dynamic"] = 1.0,
        initial_loss_scale: float | None = None,
        steps_per_increase: int = 2000,
        min_loss_scale: float | None = None,
        max_loss_scale: float | None = None,
        max_gradient_norm: float | None = None,
        max_gradient_value: float | None = None,
        log_loss_scale: bool = False,
    ) -> None:
        check_choice("fp16_type", fp16_type, ("float16", "bfloat16", "cbfloat16"))
        check_counts(1, steps_per_increase=steps_per_increase)
        if precision_opt_level not in (None, 0, 1, 2):
            raise ValueError(f"precision_opt_level must be 0, 1 or 2, not {precision_opt_level!r}.")
        numbers = {
            "loss_scaling_factor": None if loss_scaling_factor == "dynamic" else loss_scaling_factor,
            "initial_loss_scale": initial_loss_scale,
            "min_loss_scale": min_loss_scale,
            "max_loss_scale": max_loss_scale,
            "max_gradient_norm": max_gradient_norm,
            "max_gradient_value": max_gradient_value,
        }
        for name, number in numbers.items():
            if number is not None and not (isinstance(number, (int, float)) and number > 0):
                raise ValueError(f"{name} must be a positive number, not {number!r}.")
        if max_gradient_norm is not None and max_gradient_value is not None:
            raise ValueError("max_gradient_norm and max_gradient_value are two ways to clip. Give one of them.")
        self.enabled = enabled
        self.fp16_type = fp16_type
        self.precision_opt_level = precision_opt_level
        self.loss_scaling_factor = loss_scaling_factor
        self.initial_loss_scale = initial_loss_scale
        self.steps_per_increase = steps_per_increase
        self.min_loss_scale = min_loss_scale
        self.max_loss_scale = max_loss_scale
        self.max_gradient_norm = max_gradient_norm
        self.max_gradient_value = max_gradient_value
        self.log_loss_scale = log_loss_scale
        self._device, self._dtype, self._streams = "cpu", torch.bfloat16, False

    def _choose(self, device: torch.device, *, streams: bool) -> None:
        in_float16 = self.fp16_type == "float16" and (streams or device.type == "cuda")
        self._device, self._streams = device.type, streams
        self._dtype = torch.float16 if in_float16 else torch.bfloat16
        self.scaler = None
        if self.enabled and in_float16 and self.loss_scaling_factor != 1:
            start = self.initial_loss_scale or 2.0 ** (15 if streams else 16)
            start = self._bounded(start) if self.loss_scaling_factor == "dynamic" else self.loss_scaling_factor
            self.scaler = torch.amp.GradScaler(device.type, start, growth_interval=self.steps_per_increase)

    def notices(self) -> list[str]:
        found = [] if self.precision_opt_level is None else ["precision.precision_opt_level"]
        if self.enabled and self.fp16_type != "bfloat16" and self._dtype is torch.bfloat16:
            found.append(f"precision.fp16_type={self.fp16_type} (bfloat16 is used)")
        if self.scaler is None and self.loss_scaling_factor != 1:
            found.append("precision.loss_scaling_factor (only float16 scales its loss)")
        return found

    def autocast_context_manager(self) -> contextlib.AbstractContextManager:
        return torch.autocast(self._device, self._dtype) if self.enabled else contextlib.nullcontext()

    def clip_gradients(self, trainer: Any) -> None:
        parameters = [each for group in trainer.optimizer.param_groups for each in group["params"]]
        if self.max_gradient_norm is not None:
            clip_grad_norm(trainer, parameters, self.max_gradient_norm)
        elif self.max_gradient_value is not None:
            torch.nn.utils.clip_grad_value_(parameters, self.max_gradient_value)

    def on_before_backward(self, trainer: Any, model: Any, outputs: Any) -> None:
        if self.max_gradient_norm is not None:
            expect_clipping(trainer)

    def on_before_optimizer_step(self, trainer: Any, model: Any, optimizer: Any) -> None:
        if self.log_loss_scale and self.scaler is not None:
            trainer.log_metrics(loss_scale=self.scaler.get_scale())

    def _step(self, optimizer: torch.optim.Optimizer) -> bool:
        if self.scaler is None:
            return super()._step(optimizer)
        before = self.scaler.get_scale()
        self.scaler.step(optimizer)
        self.scaler.update()
        after = self.scaler.get_scale()
        wanted = self._bounded(after) if self.loss_scaling_factor == "dynamic" else before
        if wanted != after:
            self.scaler.update(float(wanted))
        # After an overflow a wafer holds its schedulers, and a GPU does not.
        return after >= before or not self._streams

    def _bounded(self, scale: float) -> float:
        return min(max(scale, self.min_loss_scale or 0), self.max_loss_scale or float("inf"))
