"""Loss scaling by the wafer's rule."""

from typing import Any, Literal

import torch

_LEAST = 2.0**-14
_NEVER = 2**31 - 1


class LossScaler(torch.amp.GradScaler):
    """torch's scales, unscales and skips. What differs is when the scale changes, and that it has bounds."""

    def __init__(
        self,
        fp16_type: str,
        factor: float | Literal["dynamic"],
        *,
        initial: float | None = None,
        steps_per_increase: int = 2000,
        least: float | None = None,
        most: float | None = None,
        overflow_tolerance: float = 0.0,
    ) -> None:
        top = 2.0 ** (31 if fp16_type == "cbfloat16" else 15)
        self._least, self._most = (least or _LEAST, most or top) if factor == "dynamic" else (factor, factor)
        if self._least > self._most:
            raise ValueError(f"min_loss_scale is {self._least:g}, which is above max_loss_scale, {self._most:g}.")
        self._steps_per_increase, self._tolerance = steps_per_increase, overflow_tolerance
        # Since the scale last changed.
        self._steps = self._overflows = 0
        self.overflowed = False
        # The scale follows the loss to its device, whichever is named here.
        super().__init__("cpu", self._bounded(initial or top), growth_interval=_NEVER)

    def _bounded(self, scale: float) -> float:
        return float(min(max(scale, self._least), self._most))

    def update(self, new_scale: Any = None) -> None:
        scale = self.get_scale()
        super().update(new_scale)
        if new_scale is not None:
            return
        self.overflowed = self.get_scale() < scale
        self._steps, self._overflows = self._steps + 1, self._overflows + self.overflowed
        if self.overflowed and self._overflows > self._tolerance * self._steps:
            scale, self._steps, self._overflows = scale / 2, 0, 0
        elif not self.overflowed and self._steps > self._steps_per_increase:
            scale, self._steps, self._overflows = scale * 2, 0, 0
        super().update(self._bounded(scale))

    def state_dict(self) -> dict[str, Any]:
        """With torch's keys, so that either scaler goes on from the other."""
        own = {"growth_interval": self._steps_per_increase, "_growth_tracker": self._steps}
        return super().state_dict() | own | {"overflows": self._overflows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The settings of this run stay."""
        self._steps, self._overflows = int(state_dict["_growth_tracker"]), int(state_dict.get("overflows", 0))
        super().load_state_dict(super().state_dict() | {"scale": self._bounded(state_dict["scale"])})
