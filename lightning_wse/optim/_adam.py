"""Model Zoo's Adam and AdamW, which add ``eps`` before the bias correction."""

import collections
import math

import torch
from torch import Tensor
from torch.optim.adam import adam

from lightning_wse.optim._base import POWERS, OwnUpdate, Params, laid_out_like, scalar
from lightning_wse.optim._checks import check_numbers, check_pair
from lightning_wse.streaming._optimizer import Group, State, by_element
from lightning_wse.streaming._tensors import is_dense

# At this step count torch's own bias corrections are exactly 1.
_NEVER_CORRECTED = 1e30


@by_element
class AdamBase(OwnUpdate):
    """Adam with both kinds of decay.

    Args:
        lr: The learning rate.
        betas: How slowly the averages of the gradient and of its square move.
        eps: Added to the root of the second average, before bias correction.
        weight_decay: Decay of the weights themselves, in proportion to the rate.
        l2_regularization_rate: The share of each weight that is added to its gradient.
        correct_bias: Whether to make up for the averages' start at zero.
        amsgrad: Whether to divide by the largest second average so far.
    """

    _arrays = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    _others = POWERS

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        l2_regularization_rate: float = 0.0,
        correct_bias: bool = True,
        amsgrad: bool = False,
    ) -> None:
        check_pair("betas", betas, below=1)
        check_numbers(eps=eps, l2_regularization_rate=l2_regularization_rate)
        options = {"l2_regularization_rate": l2_regularization_rate, "correct_bias": correct_bias, "amsgrad": amsgrad}
        super().__init__(params, lr, weight_decay, betas=tuple(betas), eps=eps, **options)

    def _decays(self, group: Group) -> tuple[float, float]:
        """The decoupled one, and L2."""
        return group["weight_decay"], group["l2_regularization_rate"]

    def _loaded_state(self, state: State, group: Group) -> State:
        if "step" in state:  # From torch's Adam. Without its powers, the correction would start again.
            step = float(state.pop("step"))
            state |= {name: beta ** (step + 1) for name, beta in zip(POWERS, group["betas"], strict=True)}
        return state

    def _correction(self, parameter: Tensor, group: Group) -> float:
        """This step's bias correction. The powers are kept in float32, whose rounding shows in the loss curve."""
        if not group["correct_bias"]:
            return 1.0
        state, powers = self.state[parameter], []
        for name, beta in zip(POWERS, group["betas"], strict=True):
            power = state[name].cpu() if name in state else scalar(beta)
            powers.append(power.item())
            state[name] = power * beta
        return math.sqrt(1 - powers[1]) / (1 - powers[0])

    def _update_group(self, parameters: list[Tensor], group: Group) -> None:
        """torch's fused kernel makes one pass with no temporary. The correction reaches it as a factor of the rate."""
        decay, l2 = self._decays(group)
        names = self._arrays[: 2 + bool(group["amsgrad"])]
        calls = collections.defaultdict(list)
        for parameter in parameters:
            gradient = laid_out_like(parameter, self._gradient(parameter))
            if decay and l2:  # The kernel has room for one of them.
                gradient = gradient.add(parameter, alpha=l2)
            tensors = [parameter, gradient, *(self._moment(parameter, name) for name in names)]
            calls[self._correction(parameter, group), _can_fuse(tensors)].append(tensors)
        for (correction, fused), rows in calls.items():
            weights, gradients, firsts, seconds, *largest = map(list, zip(*rows, strict=True))
            counts = [
                torch.full((), _NEVER_CORRECTED, dtype=torch.float32, device=each.device if fused else "cpu")
                for each in weights
            ]
            adam(
                weights,
                gradients,
                firsts,
                seconds,
                largest[0] if largest else [],
                counts,
                foreach=False,
                fused=fused,
                decoupled_weight_decay=bool(decay),
                amsgrad=bool(largest),
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=float(group["lr"]) * correction,
                weight_decay=decay / correction if decay else l2,
                eps=group["eps"],
                maximize=False,
            )


def _can_fuse(tensors: list[Tensor]) -> bool:
    """The kernel walks through memory, whatever the strides are."""
    weight = tensors[0]
    if not weight.is_floating_point() or not (weight.is_cpu or weight.is_cuda):
        return False
    return is_dense(weight) and len({(each.shape, each.stride(), each.dtype) for each in tensors}) == 1


@by_element
class AdamW(AdamBase):
    """Adam with decoupled decay. Unlike torch's, it adds ``eps`` before the bias correction.

    Args:
        lr: The learning rate.
        betas: How slowly the averages of the gradient and of its square move.
        eps: Added to the root of the second average.
        weight_decay: Decay of the weights themselves, in proportion to the rate.
        correct_bias: Whether to make up for the averages' start at zero.
        amsgrad: Whether to divide by the largest second average so far.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, 0.0, correct_bias, amsgrad)


@by_element
class Adam(AdamBase):
    """Adam with L2 decay. Unlike torch's, it adds ``eps`` before the bias correction.

    Args:
        lr: The learning rate.
        betas: How slowly the averages of the gradient and of its square move.
        eps: Added to the root of the second average.
        weight_decay: The share of each weight that is added to its gradient. ``OptimizerFactory`` exempts none.
        amsgrad: Whether to divide by the largest second average so far.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad=amsgrad)

    def _decays(self, group: Group) -> tuple[float, float]:
        return 0.0, group["weight_decay"]

    def _loaded_group(self, own: Group, saved: Group) -> Group:
        group = super()._loaded_group(own, saved)
        # Model Zoo keeps the rate under this name, where no scheduler reaches it.
        if rate := group["l2_regularization_rate"]:
            group |= {"weight_decay": rate, "l2_regularization_rate": 0.0}
        return group
