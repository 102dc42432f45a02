"""Decides which rank of a node holds and updates each parameter."""

import collections
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_wse.streaming._optimizer import parameters_of


class Owners:
    """Every rank works this out alike. A parameter keeps its owner, so that freezing it moves nothing."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._owners = WeakIdKeyDictionary()

    def __getitem__(self, parameter: Tensor) -> int:
        owner: int = self._owners[parameter]
        return owner

    def assign(self, parameters: Sequence[Tensor], optimizers: Sequence[Optimizer]) -> None:
        """Each optimizer's work is split evenly, and so are the weights that none trains."""
        new = [parameter for parameter in parameters if parameter not in self._owners]
        trainer = {id(each): index for index, optimizer in enumerate(optimizers) for each in parameters_of(optimizer)}
        kinds = collections.defaultdict(list)
        for parameter in new:
            kinds[trainer.get(id(parameter)) if parameter.requires_grad else None].append(parameter)
        for kind in kinds.values():
            # In unbroken runs, so that what a rank gives up is a large free range.
            total, before = sum(parameter.nbytes for parameter in kind), 0
            for parameter in kind:
                self._owners[parameter] = (before + parameter.nbytes // 2) * self._ranks // total
                before += parameter.nbytes
