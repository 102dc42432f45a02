"""Muon for a model's matrices and AdamW for the rest, as one optimizer, which is all that Lightning steps itself."""

import math

import torch
from torch import Tensor

from lightning_wse.optim._base import OwnUpdate, Params, scalar
from lightning_wse.optim._checks import check_number, check_pair
from lightning_wse.streaming._footprint import state_bytes
from lightning_wse.streaming._optimizer import Group, by_parameter

# Of the quintic Newton-Schulz iteration, from Keller Jordan's Muon.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


@by_parameter
class MuonAdamW(OwnUpdate):
    """Orthogonalizes the momentum of each matrix. Other shapes, and groups with `"use_muon": False`, follow AdamW.

    Args:
        lr: The learning rate.
        momentum: Muon's.
        nesterov: Whether Muon looks one step ahead.
        ns_steps: Newton-Schulz iterations.
        muon_eps: Added to a matrix's norm before the first of them.
        betas: AdamW's.
        eps: AdamW's.
        weight_decay: Decay of the weights themselves, in proportion to the rate.
    """

    _arrays = ("momentum_buffer", "exp_avg", "exp_avg_sq")
    _others = ("step",)

    def __init__(
        self,
        params: Params,
        lr: float = 6e-4,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        muon_eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        check_number("momentum", momentum, below=1)
        check_number("ns_steps", ns_steps, positive=True, below=100)
        check_number("muon_eps", muon_eps, positive=True)
        check_number("eps", eps)
        check_pair("betas", betas, below=1)
        own = {"momentum": momentum, "nesterov": nesterov, "ns_steps": ns_steps, "muon_eps": muon_eps}
        super().__init__(params, lr, weight_decay, use_muon=True, betas=tuple(betas), eps=eps, **own)

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        if group["weight_decay"]:
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
        (self._muon if _takes_muon(group, parameter) else self._adam)(parameter, gradient, group)

    def _muon(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        velocity = self._moment(parameter, "momentum_buffer").mul_(group["momentum"]).add_(gradient)
        direction = gradient.add(velocity, alpha=group["momentum"]) if group["nesterov"] else velocity
        rows, columns = parameter.shape
        step = _orthogonalized(direction, group["ns_steps"], group["muon_eps"])
        parameter.sub_(step, alpha=group["lr"] * math.sqrt(max(1, rows / columns)))

    def _adam(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        beta1, beta2 = group["betas"]
        count = self.state[parameter].setdefault("step", scalar(0)).add_(1).item()
        mean = self._moment(parameter, "exp_avg").lerp_(gradient, 1 - beta1)
        square = self._moment(parameter, "exp_avg_sq").mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        spread = (square / (1 - beta2**count)).sqrt_().add_(group["eps"])
        parameter.addcdiv_(mean, spread, value=-group["lr"] / (1 - beta1**count))


def _takes_muon(group: Group, parameter: Tensor) -> bool:
    return bool(group["use_muon"]) and parameter.dim() == 2


def _orthogonalized(matrix: Tensor, steps: int, eps: float) -> Tensor:
    """In at least float32. torch's Muon uses bfloat16, which most CPUs multiply many times slower."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix).to(torch.promote_types(matrix.dtype, torch.float32))
    x = x / (x.norm() + eps)
    a, b, c = _COEFFICIENTS
    for _ in range(steps):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return (x.T if is_tall else x).to(matrix.dtype)


state_bytes.register(MuonAdamW, lambda _, group, parameter: (2 - _takes_muon(group, parameter)) * parameter.nbytes)
