"""The wafer's numerics, as a precision plugin."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

import lightning.pytorch as pl
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor

from lightning_wse._checks import check_choice, check_counts, check_thresholds
from lightning_wse.wafer._formats import FORMATS
from lightning_wse.wafer._levels import Levels
from lightning_wse.wafer._loss_scaler import LossScaler
from lightning_wse.wafer._products import Rounding


class WSEPrecision(MixedPrecision):
    """Rounds the operands and gradients of matrix products to 16 bits, and computes all else in float32.

    It works with or without `WSEStrategy`.

    Args:
        fp16_type: What the operands are rounded to.
        precision_opt_level: 0 leaves attention in float32, and 2 rounds each product's result too. A mapping gives
            levels by globs on module names, where None is float32 and other modules have 1.
        loss_scaling_factor: A fixed number, or "dynamic", which is the default except for bfloat16.
        initial_loss_scale: Where dynamic scaling starts. By default at its greatest.
        steps_per_increase: The scale doubles after one more than this many steps without an overflow.
        min_loss_scale: By default 2^-14.
        max_loss_scale: By default 2^31 for cbfloat16, and otherwise 2^15.
        overflow_tolerance: The share of the steps that may overflow before the scale halves.
    """

    def __init__(
        self,
        fp16_type: Literal["cbfloat16", "bfloat16", "float16"] = "cbfloat16",
        *,
        precision_opt_level: int | dict[str, int | None] = 1,
        loss_scaling_factor: float | Literal["dynamic"] | None = None,
        initial_loss_scale: float | None = None,
        steps_per_increase: int = 2000,
        min_loss_scale: float | None = None,
        max_loss_scale: float | None = None,
        overflow_tolerance: float = 0.0,
    ) -> None:
        check_choice("fp16_type", fp16_type, FORMATS)
        check_scaling(loss_scaling_factor, steps_per_increase, initial_loss_scale, min_loss_scale, max_loss_scale)
        if not (isinstance(overflow_tolerance, int | float) and 0 <= overflow_tolerance < 1):
            raise ValueError(f"overflow_tolerance must be a share from 0 up to 1, not {overflow_tolerance!r}.")
        factor = loss_scaling_factor or (1.0 if fp16_type == "bfloat16" else "dynamic")
        tuned = initial_loss_scale or min_loss_scale or max_loss_scale or overflow_tolerance
        if factor != "dynamic" and (tuned or steps_per_increase != 2000):
            raise ValueError(
                f"The loss scale is fixed at {factor:g}, so the settings of a dynamic one would have no effect. Leave "
                "them out, or set loss_scaling_factor='dynamic'."
            )
        scaler = None
        if fp16_type != "bfloat16" or factor != 1:
            scaler = LossScaler(
                fp16_type,
                factor,
                initial=initial_loss_scale,
                steps_per_increase=steps_per_increase,
                least=min_loss_scale,
                most=max_loss_scale,
                overflow_tolerance=overflow_tolerance,
            )
        super().__init__("bf16-mixed" if scaler is None else "16-mixed", "cpu", scaler)
        self.fp16_type = fp16_type
        self._rounding = Rounding(FORMATS[fp16_type], Levels(precision_opt_level))
        self._model: Any = None

    def connect(self, model: Any, optimizers: Any, lr_schedulers: Any) -> Any:
        # Under DDP it is a wrapper, whose name would come before every module's.
        self._model = next((each for each in model.modules() if isinstance(each, pl.LightningModule)), model)
        self._rounding.levels.of(self._model)
        return super().connect(model, optimizers, lr_schedulers)

    def teardown(self) -> None:
        self._model = None

    @contextlib.contextmanager
    def forward_context(self) -> Iterator[None]:
        with self._rounding.computing(self._model):
            yield

    def backward(self, tensor: Tensor, model: "pl.LightningModule", *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        with self.forward_context():
            super().backward(tensor, model, *args, **kwargs)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict:  # The run that saved it may not have scaled its loss.
            super().load_state_dict(state_dict)


def check_scaling(factor: object, steps_per_increase: int, initial: object, least: object, most: object) -> None:
    check_counts(1, steps_per_increase=steps_per_increase)
    check_thresholds(loss_scaling_factor=None if factor == "dynamic" else factor)
    check_thresholds(initial_loss_scale=initial, min_loss_scale=least, max_loss_scale=most)
