"""How many bytes a run will keep in MemoryX, worked out before anything is allocated."""

import dataclasses
import functools
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, optim
from torch.optim import Optimizer

from lightning_wse.streaming._optimizer import needed_whole
from lightning_wse.streaming._pattern import MOST_DENSITY, mask_bytes
from lightning_wse.streaming._sizes import format_size
from lightning_wse.streaming._tensors import is_plain


@dataclasses.dataclass(frozen=True)
class Footprint:
    parameters: int
    weights: int
    gradients: int
    optimizer_state: int
    copies: int = 0  # Of the weights, such as a callback's average.
    masks: int = 0

    @classmethod
    def of(
        cls,
        parameters: Iterable[Tensor],
        optimizers: Sequence[Optimizer],
        borrowed: Container[int] = (),
        densities: Mapping[int, float] | None = None,
    ) -> "Footprint":
        """Another rank holds the weights and state of the parameters whose ids are ``borrowed``.

        ``densities`` has those of the sparse ones, also by id.

        A parameter on the meta device counts as the real one that it stands for.
        """
        stored = [parameter for parameter in parameters if is_plain(parameter) or parameter.is_meta]
        trainable = {id(parameter): parameter for parameter in stored if parameter.requires_grad and optimizers}
        densities = densities or {}
        compact = compact_densities(densities, optimizers)
        return cls(
            masks=sum(mask_bytes(each, compact.get(id(each))) for each in stored if id(each) in densities),
            parameters=sum(parameter.numel() for parameter in stored),
            weights=sum(
                storage.nbytes()
                for storage in {parameter.untyped_storage() for parameter in stored if id(parameter) not in borrowed}
            ),
            gradients=sum(round(each.nbytes * compact.get(key, 1)) for key, each in trainable.items()),
            optimizer_state=sum(
                round(state_bytes(optimizer, group, parameter) * compact.get(id(parameter), 1))
                for optimizer in optimizers
                for group in optimizer.param_groups
                for parameter in group["params"]
                if id(parameter) in trainable and id(parameter) not in borrowed
            ),
        )

    @classmethod
    def of_node(cls, ranks: Sequence["Footprint"]) -> "Footprint":
        _, *parts = zip(*map(dataclasses.astuple, ranks), strict=True)
        return cls(ranks[0].parameters, *map(sum, parts))

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer_state + self.copies + self.masks

    def __str__(self) -> str:
        parts = {"weights": self.weights, "gradients": self.gradients, "optimizer state": self.optimizer_state}
        parts |= {"copies of weights": self.copies, "masks": self.masks}
        listed = ", ".join(f"{name} {format_size(nbytes)}" for name, nbytes in parts.items() if nbytes)
        return f"{format_size(self.total)} ({listed})" if listed else format_size(0)


def compact_densities(densities: Mapping[int, float], optimizers: Sequence[Optimizer]) -> dict[int, float]:
    """Of the sparse weights, by id, those whose gradient and state are kept for the live entries alone."""
    whole = needed_whole(optimizers)
    return {key: density for key, density in densities.items() if density <= MOST_DENSITY and key not in whole}


@functools.singledispatch
def state_bytes(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> int:
    """The arrays that the optimizer keeps for one parameter. A class that this gets wrong registers its own."""
    if isinstance(optimizer, optim.RMSprop):
        copies = 1 + bool(group["momentum"]) + bool(group["centered"])
    elif isinstance(optimizer, optim.LBFGS):
        copies = 2 * group["history_size"] + 2
    elif isinstance(optimizer, (optim.Adagrad, optim.ASGD, optim.Muon)):
        copies = 1
    else:
        # Right for the rest of torch's optimizers, and the best guess for any other.
        copies = 2 + bool(group.get("amsgrad"))
    return copies * parameter.nbytes


@state_bytes.register(optim.SGD)
def momentum_bytes(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> int:
    return parameter.nbytes if group["momentum"] else 0


@state_bytes.register(optim.Adafactor)
def factored_bytes(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> int:
    if parameter.dim() < 2:
        return parameter.nbytes
    *stack, rows, columns = parameter.shape
    return math.prod(stack) * (rows + columns) * parameter.itemsize
