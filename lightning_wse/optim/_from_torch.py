"""The optimizers whose update is torch's, with Model Zoo's arguments, order and defaults."""

import math
from typing import ClassVar

from torch import optim

from lightning_wse.optim._base import LoadsModelZooState, Params, scalar
from lightning_wse.optim._unlisted import unlisted
from lightning_wse.streaming._optimizer import Group, State, by_element


class _Counted(LoadsModelZooState):
    _others: ClassVar[tuple[str, ...]] = ("step",)

    def _loaded_state(self, state: State, group: Group) -> State:
        # torch always counts steps. Model Zoo does so only where the update needs it.
        return state | {"step": scalar(float(state.get("step", 0)))}


@by_element
@unlisted
class Adadelta(_Counted, optim.Adadelta):
    """``torch.optim.Adadelta``."""

    _arrays = ("square_avg", "acc_delta")

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, rho, eps, weight_decay, maximize=maximize)


@by_element
@unlisted
class Adagrad(_Counted, optim.Adagrad):
    """``torch.optim.Adagrad``, with a larger ``eps``."""

    _arrays = ("sum",)

    def __init__(
        self,
        params: Params,
        lr: float = 0.01,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-6,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, lr_decay, weight_decay, initial_accumulator_value, eps, maximize=maximize)


@by_element
@unlisted
class Adamax(_Counted, optim.Adamax):
    """``torch.optim.Adamax``, with a smaller rate and a larger ``eps``."""

    _arrays = ("exp_avg", "exp_inf")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, maximize=maximize)

    def _loaded_state(self, state: State, group: Group) -> State:
        if "beta1_power" in state:
            # Model Zoo keeps beta ** (steps + 1), which in time underflows.
            power, beta = max(float(state.pop("beta1_power")), math.ulp(0)), group["betas"][0]
            state["step"] = round(math.log(power, beta)) - 1 if beta else 0
        return super()._loaded_state(state, group)


@by_element
@unlisted
class ASGD(_Counted, optim.ASGD):
    """``torch.optim.ASGD``."""

    _arrays = ("ax",)
    _others = ("step", "eta", "mu")

    def __init__(
        self,
        params: Params,
        lr: float = 0.01,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0.0,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, lambd, alpha, t0, weight_decay, maximize=maximize)


@by_element
@unlisted
class NAdam(_Counted, optim.NAdam):
    """``torch.optim.NAdam``."""

    _arrays = ("exp_avg", "exp_avg_sq")
    _others = ("step", "mu_product")

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum_decay: float = 4e-3,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, momentum_decay)


@by_element
@unlisted
class RAdam(_Counted, optim.RAdam):
    """``torch.optim.RAdam``, with a larger ``eps``."""

    _arrays = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)


@by_element
@unlisted
class RMSprop(_Counted, optim.RMSprop):
    """``torch.optim.RMSprop``."""

    _arrays = ("square_avg", "momentum_buffer", "grad_avg")

    def __init__(
        self,
        params: Params,
        lr: float = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
    ) -> None:
        super().__init__(params, lr, alpha, eps, weight_decay, momentum, centered)


@by_element
@unlisted
class Rprop(_Counted, optim.Rprop):
    """``torch.optim.Rprop``."""

    _arrays = ("prev", "step_size")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50.0),
    ) -> None:
        super().__init__(params, lr, etas, step_sizes)
