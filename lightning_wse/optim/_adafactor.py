"""Adafactor without momentum or relative steps, as Model Zoo has it."""

import math

import torch
from torch import Tensor

from lightning_wse._checks import check_choice
from lightning_wse.optim._base import OwnUpdate, Params, scalar
from lightning_wse.optim._checks import check_pair
from lightning_wse.streaming._footprint import factored_bytes, state_bytes
from lightning_wse.streaming._optimizer import Group, by_parameter


@by_parameter
class Adafactor(OwnUpdate):
    """Keeps a matrix's second moment as one number for each row and each column.

    Args:
        lr: The learning rate. It may be left to a scheduler.
        eps: What is added to each squared gradient, and the least scale of a parameter.
        clip_threshold: The largest root mean square of an update. Only 1 is supported.
        decay_rate: At step t, the second moment moves ``t ** decay_rate`` of the way to the squared gradient.
        beta1: Momentum is not supported.
        weight_decay: Decay of the weights themselves, in proportion to the step size.
        scale_parameter: Whether the step size is the rate times the parameter's root mean square.
        relative_step: Not supported: use a scheduler.
        warmup_init: Not supported: use a scheduler.
    """

    _arrays = ("exp_avg_sq",)
    _others = ("step", "exp_avg_sq_row", "exp_avg_sq_col")

    def __init__(
        self,
        params: Params,
        lr: float | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = False,
        warmup_init: bool = False,
    ) -> None:
        check_pair("eps", eps)
        if not decay_rate <= 0:
            raise ValueError(f"decay_rate is an exponent and must be at most 0, not {decay_rate!r}.")
        check_choice("clip_threshold", clip_threshold, [1.0])
        check_choice("beta1", beta1, [None])
        check_choice("relative_step", relative_step, [False])
        check_choice("warmup_init", warmup_init, [False])
        super().__init__(
            params, lr, weight_decay, eps=tuple(eps), decay_rate=decay_rate, scale_parameter=scale_parameter
        )

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        state = self.state[parameter]
        step = float(state.get("step", 0)) + 1
        state["step"] = scalar(step)
        share = step ** group["decay_rate"]
        # The only temporary of the parameter's size: first the squares, then the update.
        update = gradient.square().add_(group["eps"][0])
        if parameter.dim() > 1:
            for name, dim in (("exp_avg_sq_row", -1), ("exp_avg_sq_col", -2)):
                mean = update.mean(dim)
                state.setdefault(name, torch.zeros_like(mean)).mul_(1 - share).add_(mean, alpha=share)
            rows, columns = state["exp_avg_sq_row"], state["exp_avg_sq_col"]
            torch.mul(gradient, (rows / rows.mean(-1, keepdim=True)).rsqrt_().unsqueeze(-1), out=update)
            update.mul_(columns.rsqrt().unsqueeze(-2))
        else:
            moment = self._moment(parameter, "exp_avg_sq").mul_(1 - share).add_(update, alpha=share)
            torch.rsqrt(moment, out=update).mul_(gradient)
        update.div_(_root_mean_square(update).clamp_(min=1))
        if group["weight_decay"]:
            update.add_(parameter, alpha=group["weight_decay"])
        if group["scale_parameter"]:
            update.mul_(_root_mean_square(parameter).clamp_(min=group["eps"][1]))
        parameter.sub_(update, alpha=group["lr"])


def _root_mean_square(tensor: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(tensor)
    return norm / math.sqrt(tensor.numel())


state_bytes.register(Adafactor, factored_bytes)
