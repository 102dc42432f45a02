"""LAMB: Adam's direction, at a length that follows each parameter's norm."""

import torch
from torch import Tensor

from lightning_wse.optim._base import OwnUpdate, Params
from lightning_wse.optim._checks import check_numbers, check_pair
from lightning_wse.streaming._optimizer import Group, by_parameter

_LARGEST_NORM = 10


@by_parameter
class Lamb(OwnUpdate):
    """Scales each parameter's uncorrected Adam update to the parameter's norm, or to 10 if that is less.

    Args:
        lr: The learning rate.
        betas: How slowly the averages of the gradient and of its square move.
        eps: Added to the root of the second average.
        weight_decay: The share of each weight that is added to its update, before scaling.
        adam: Whether to leave the update unscaled.
    """

    _arrays = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        adam: bool = False,
    ) -> None:
        check_pair("betas", betas, below=1)
        check_numbers(eps=eps)
        super().__init__(params, lr, weight_decay, betas=tuple(betas), eps=eps, adam=adam)

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        beta1, beta2 = group["betas"]
        first = self._moment(parameter, "exp_avg").lerp_(gradient, 1 - beta1)
        second = self._moment(parameter, "exp_avg_sq").mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        update = second.sqrt().add_(group["eps"])
        torch.div(first, update, out=update)
        if group["weight_decay"]:
            update.add_(parameter, alpha=group["weight_decay"])
        if not group["adam"]:
            wanted, found = torch.linalg.vector_norm(parameter), torch.linalg.vector_norm(update)
            update.mul_(torch.where((wanted > 0) & (found > 0), wanted.clamp(max=_LARGEST_NORM) / found, 1))
        parameter.sub_(update, alpha=group["lr"])
