"""SGD whose momentum starts at zero, where torch's starts at the first gradient."""

from torch import Tensor
from torch.optim.sgd import sgd

from lightning_wse.optim._base import OwnUpdate, Params
from lightning_wse.optim._checks import check_numbers
from lightning_wse.streaming._footprint import momentum_bytes, state_bytes
from lightning_wse.streaming._optimizer import Group, by_element


@by_element
class SGD(OwnUpdate):
    """As torch's, except that dampening applies on the first step too.

    Args:
        lr: The learning rate. It may be left to a scheduler.
        momentum: The share of the last direction that is kept.
        dampening: The share of the gradient that is left out of the direction.
        weight_decay: The share of each weight that is added to its gradient.
        nesterov: Whether to look a step ahead. It needs momentum and no dampening.
        maximize: Whether to climb the gradient.
    """

    _arrays = ("momentum_buffer",)

    def __init__(
        self,
        params: Params,
        lr: float | None = None,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        maximize: bool = False,
    ) -> None:
        check_numbers(momentum=momentum, dampening=dampening)
        if nesterov and (dampening or not momentum):
            raise ValueError(f"nesterov needs momentum and no dampening, but they are {momentum} and {dampening}.")
        options = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov, "maximize": maximize}
        super().__init__(params, lr, weight_decay, **options)

    def _update_group(self, parameters: list[Tensor], group: Group) -> None:
        gradients = [each.grad for each in parameters if each.grad is not None]
        sgd(
            parameters,
            gradients,
            [self._moment(each, "momentum_buffer") if group["momentum"] else None for each in parameters],
            has_sparse_grad=any(each.is_sparse for each in gradients),
            **{name: group[name] for name in ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")},
        )


state_bytes.register(SGD, momentum_bytes)
