"""Lion: steps of one size, in the direction of a smoothed gradient."""

from torch import Tensor

from lightning_wse.optim._base import OwnUpdate, Params
from lightning_wse.optim._checks import check_pair
from lightning_wse.streaming._footprint import state_bytes
from lightning_wse.streaming._optimizer import Group, by_element


@by_element
class Lion(OwnUpdate):
    """Moves each weight by the rate, against the sign of a blend of its gradient and their average.

    Args:
        lr: The learning rate.
        betas: The average's share of the blend, and how slowly the average moves.
        weight_decay: Decay of the weights themselves, in proportion to the rate.
    """

    _arrays = ("exp_avg",)

    def __init__(
        self, params: Params, lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0.0
    ) -> None:
        check_pair("betas", betas, below=1)
        super().__init__(params, lr, weight_decay, betas=tuple(betas))

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        beta1, beta2 = group["betas"]
        average = self._moment(parameter, "exp_avg")
        if group["weight_decay"]:
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.sub_(average.lerp(gradient, 1 - beta1).sign_(), alpha=group["lr"])
        average.lerp_(gradient, 1 - beta2)


state_bytes.register(Lion, lambda optimizer, group, parameter: parameter.nbytes)
