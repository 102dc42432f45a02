"""Autocasting, loss scaling and gradient clipping."""

import contextlib
from typing import Any, Literal

import torch

from lightning_wse._checks import check_choice, check_thresholds
from lightning_wse.callbacks._machinery import Machinery
from lightning_wse.callbacks._norms import clip_grad_norm, expect_clipping
from lightning_wse.plugin._wse_precision import check_scaling
from lightning_wse.streaming._optimizer import parameters_of
from lightning_wse.wafer._formats import FORMATS
from lightning_wse.wafer._levels import Levels
from lightning_wse.wafer._loss_scaler import LossScaler
from lightning_wse.wafer._products import Rounding, is_slow, widening


class Precision(Machinery):
    """Computes in float32 and clips nothing. It is the base of `MixedPrecision`."""

    scaler: LossScaler | None = None

    def autocast_context_manager(self) -> contextlib.AbstractContextManager:
        """Around the forward pass."""
        return contextlib.nullcontext()

    def clip_gradients(self, trainer: Any) -> None:
        """Runs after `on_before_optimizer_step`, on unscaled gradients."""

    def _products(self, trainer: Any) -> contextlib.AbstractContextManager:
        """Around the forward and the backward pass."""
        return contextlib.nullcontext()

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
        fp16_type: `cbfloat16` is emulated, as by `WSEPrecision`. On the CPU backend `float16` means bfloat16.
        precision_opt_level: As for `WSEPrecision`. By default 1.
        loss_scaling_factor: A fixed number, or `dynamic`. bfloat16 does not scale its loss.
        initial_loss_scale: Where dynamic scaling starts: by default at its greatest, or 2^16 on the GPU backend.
        steps_per_increase: The scale doubles after one more than this many steps without an overflow.
        min_loss_scale: The least dynamic scale, by default 2^-14.
        max_loss_scale: The greatest: by default 2^31 for cbfloat16, and 2^15 for float16.
        max_gradient_norm: Clips the norm of all gradients together.
        max_gradient_value: Clips each element.
        log_loss_scale: Logs `loss_scale`, if the loss is scaled.
    """

    def __init__(
        self,
        enabled: bool = True,
        fp16_type: Literal["float16", "bfloat16", "cbfloat16"] = "bfloat16",
        precision_opt_level: int | dict[str, int | None] | None = None,
        loss_scaling_factor: float | Literal["dynamic"] = 1.0,
        initial_loss_scale: float | None = None,
        steps_per_increase: int = 2000,
        min_loss_scale: float | None = None,
        max_loss_scale: float | None = None,
        max_gradient_norm: float | None = None,
        max_gradient_value: float | None = None,
        log_loss_scale: bool = False,
    ) -> None:
        check_choice("fp16_type", fp16_type, FORMATS)
        check_scaling(loss_scaling_factor, steps_per_increase, initial_loss_scale, min_loss_scale, max_loss_scale)
        check_thresholds(max_gradient_norm=max_gradient_norm, max_gradient_value=max_gradient_value)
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
        self._levels = Levels(precision_opt_level)
        self._choose(torch.device("cpu"), streams=True)

    def _choose(self, device: torch.device, *, streams: bool) -> None:
        self._device = device
        lacks_float16 = not streams and device.type == "cpu"
        self._type = "bfloat16" if self.fp16_type == "float16" and lacks_float16 else self.fp16_type
        self._rounding = Rounding(FORMATS[self._type], self._levels)
        # The GPU backend's float16 has torch's rule, as in Model Zoo.
        self._as_a_wafer = streams or self._type == "cbfloat16"
        self.scaler = None
        if self.enabled and self._type != "bfloat16" and (self._as_a_wafer or self.loss_scaling_factor != 1):
            ours = self._as_a_wafer
            self.scaler = LossScaler(
                self._type,
                self.loss_scaling_factor,
                initial=self.initial_loss_scale or (None if ours else 2.0**16),
                steps_per_increase=self.steps_per_increase - (not ours),
                least=self.min_loss_scale or (None if ours else 2.0**-126),
                most=self.max_loss_scale or (None if ours else 2.0**127),
            )

    def notices(self) -> list[str]:
        found = ["precision.precision_opt_level"] * (not self.enabled and self.precision_opt_level is not None)
        if self.enabled and self._type != self.fp16_type:
            found.append(f"precision.fp16_type={self.fp16_type} (bfloat16 is used)")
        if self.scaler is None and self.loss_scaling_factor != 1:
            found.append("precision.loss_scaling_factor (only float16 and cbfloat16 scale their loss)")
        if self.scaler is None or self.loss_scaling_factor != "dynamic":
            names = ["initial_loss_scale", "min_loss_scale", "max_loss_scale"]
            names += ["steps_per_increase"] * (self.steps_per_increase != 2000)
            found += [f"precision.{name}" for name in names if getattr(self, name)]
        return found

    def _prepare_model(self, model: Any) -> None:
        self._levels.of(model)

    def on_fit_start(self, trainer: Any, *_: Any) -> None:
        if self.enabled and self._type == "cbfloat16" and self.loss_scaling_factor != "dynamic":
            trainer.logger.warning("A wafer refuses cbfloat16 unless precision.loss_scaling_factor is dynamic.")

    @property
    def _autocast_type(self) -> torch.dtype | None:
        """torch has no type for cbfloat16, and autocast has no levels."""
        return FORMATS[self._type].dtype if self.enabled and self._levels.are_default else None

    def autocast_context_manager(self) -> contextlib.AbstractContextManager:
        dtype = self._autocast_type
        return contextlib.nullcontext() if dtype is None else torch.autocast(self._device.type, dtype)

    def _products(self, trainer: Any) -> contextlib.AbstractContextManager:
        if (dtype := self._autocast_type) is not None:
            return widening() if is_slow(self._device, dtype) else contextlib.nullcontext()
        return self._rounding.computing(trainer.model) if self.enabled else contextlib.nullcontext()

    def clip_gradients(self, trainer: Any) -> None:
        parameters = parameters_of(trainer.optimizer)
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
        self.scaler.step(optimizer)
        self.scaler.update()
        # After an overflow a wafer holds its schedulers, and a GPU does not.
        return not (self.scaler.overflowed and self._as_a_wafer)
