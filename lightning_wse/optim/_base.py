"""What the optimizers share: loading Model Zoo's state, and the frame of a step."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_wse.optim._checks import check_number
from lightning_wse.optim._unlisted import unlisted
from lightning_wse.streaming._optimizer import Group, State, parameters_of
from lightning_wse.streaming._tensors import is_dense

Params = Iterable[Any]

TAGS = "tags"
RATE_FACTOR = "adjust_learning_rate"
DECAY_FACTOR = "adjust_val"
POWERS = ("beta1_power", "beta2_power")


@unlisted
class LoadsModelZooState(Optimizer):
    _arrays: ClassVar[tuple[str, ...]]  # The names of state that has its parameter's shape.
    _others: ClassVar[tuple[str, ...]] = ()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take a state of this class, or of Model Zoo's. Tags and factors stay as they were configured."""
        saved, found = state_dict["param_groups"], state_dict["state"]
        sizes = [[len(group["params"]) for group in groups] for groups in (saved, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the saved groups hold {sizes[0]} parameters, and this optimizer's hold {sizes[1]}")
        groups = [self._loaded_group(*pair) for pair in zip(self.param_groups, saved, strict=True)]
        members = [(key, group) for group in groups for key in group["params"]]
        owners, states = {}, {}
        for parameter, (key, group) in zip(parameters_of(self), members, strict=True):
            if found.get(key):
                owners[key] = parameter
                states[key] = self._fitted(self._loaded_state(dict(found[key]), group), parameter, key)
        super().load_state_dict({**state_dict, "param_groups": groups, "state": states})
        # torch gives them the weight's type, and bfloat16 rounds 0.999 to 1.
        for key, state in states.items():
            self.state[owners[key]] |= {name: scalar(float(state[name])) for name in POWERS if name in state}

    def _fitted(self, state: State, parameter: Tensor, key: int) -> State:
        if foreign := sorted(state.keys() - {*self._arrays, *self._others}):
            raise ValueError(f"the saved state has {foreign}, which {type(self).__name__} does not keep")
        for name in state.keys() & self._arrays:
            if state[name].shape != parameter.shape:
                found, wanted = tuple(state[name].shape), tuple(parameter.shape)
                raise ValueError(f"the saved {name} of parameter {key} has the shape {found}, not {wanted}")
            state[name] = laid_out_like(parameter, state[name])
        return state

    def _loaded_group(self, own: Group, saved: Group) -> Group:
        # Model Zoo's schedulers leave tensors in the groups.
        return own | {
            name: value.item() if isinstance(value, Tensor) and not isinstance(own.get(name), Tensor) else value
            for name, value in saved.items()
            if name not in (TAGS, RATE_FACTOR, DECAY_FACTOR)
        }

    def _loaded_state(self, state: State, group: Group) -> State:
        return state


class OwnUpdate(LoadsModelZooState):
    """An optimizer whose rule torch does not have."""

    def __init__(self, params: Params, lr: float | None, weight_decay: float, **defaults: Any) -> None:
        if lr is not None:
            check_number("lr", lr)
        check_number("weight_decay", weight_decay)
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **defaults})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, and return what ``closure`` returned."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                if parameters := [each for each in group["params"] if each.grad is not None]:
                    check_has_rate(self, group)
                    self._update_group(parameters, group)
        return loss

    def _update_group(self, parameters: list[Tensor], group: Group) -> None:
        for parameter in parameters:
            self._update(parameter, self._gradient(parameter), group)

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        raise NotImplementedError

    def _gradient(self, parameter: Tensor) -> Tensor:
        assert parameter.grad is not None
        if parameter.grad.is_sparse:
            raise RuntimeError(f"{type(self).__name__} does not take sparse gradients. Use torch.optim.SparseAdam.")
        return parameter.grad

    def _moment(self, parameter: Tensor, name: str) -> Tensor:
        """A state of the parameter's shape, which starts at zero."""
        state = self.state[parameter]
        if name not in state:
            state[name] = torch.zeros_like(parameter)
        moment: Tensor = state[name]
        return moment


def check_has_rate(optimizer: Optimizer, group: Group) -> None:
    if group.get("lr", 0) is None:
        raise ValueError(f"{type(optimizer).__name__} has no learning rate. Give it lr, or a learning-rate scheduler.")


def laid_out_like(parameter: Tensor, tensor: Tensor) -> Tensor:
    """A file keeps no strides, and they decide which kernel runs, and so the last bit of the result."""
    if tensor.stride() == parameter.stride() or not is_dense(parameter):
        return tensor
    return torch.empty_like(parameter).copy_(tensor)


def scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")
