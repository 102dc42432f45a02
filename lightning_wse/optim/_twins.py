"""Makes a weight-decay scheduler from the formula of a learning-rate scheduler."""

import inspect
import re
from typing import Any

from lightning_wse.optim._scheduler import Scheduler, WeightDecayScheduler

_NAMES = {
    "learning_rate": "val",
    "learning_rates": "vals",
    "initial_learning_rate": "initial_val",
    "end_learning_rate": "end_val",
    "base_lr": "base_val",
    "max_lr": "max_val",
}


def twin(formula: type[Scheduler], name: str) -> Any:
    """The class ``name``. Its signature and docstring, which recipes are checked against, have the twin's names."""
    original = inspect.signature(formula.__init__)
    parameters = [each.replace(name=_NAMES.get(each.name, each.name)) for each in original.parameters.values()]
    signature = original.replace(parameters=parameters)

    def __init__(*args: Any, **kwargs: Any) -> None:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            takes = ", ".join(each.name for each in parameters[1:])
            raise TypeError(f"{name}: {error}. Its arguments are {takes}.") from None
        bound.apply_defaults()
        formula.__init__(*bound.args)

    module = "lightning_wse.optim.weight_decay_scheduler"
    __init__.__signature__ = signature  # type: ignore[attr-defined]
    __init__.__annotations__ = {each.name: each.annotation for each in parameters[1:]}
    __init__.__doc__ = re.sub(r"\w+", lambda word: _NAMES.get(word[0], word[0]), formula.__init__.__doc__ or "")
    __init__.__module__, __init__.__qualname__ = module, f"{name}.__init__"
    members = {"__init__": __init__, "__module__": module, "_argument_names": _NAMES}
    members["__doc__"] = f"The weight-decay twin of ``{name.removesuffix('WD')}LR``.".replace("RestartsLR", "Restarts")
    return type(name, (formula, WeightDecayScheduler), members)
