"""Finds out whether a checkpoint's weights fit a model before any of them is loaded."""

import copy
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from lightning_wse.plugin._checkpoint_reader import CheckpointError
from lightning_wse.streaming._tensors import is_plain

_ADVICE = "Build the model as it was when saved, or adapt the weights in its on_load_checkpoint."


def check_fit(
    module: torch.nn.Module, weights: Mapping[str, Any], path: str | Path, strict: bool, advice: str = _ADVICE
) -> None:
    """torch copies every weight that fits before it complains about the rest."""
    own = module.state_dict()
    same_keys = not strict or own.keys() == weights.keys()
    if same_keys and all(_fits(own[key], weights[key]) for key in own.keys() & weights.keys()):
        return
    # The model's own hooks may yet rename or reshape what is there, and only running them tells.
    try:
        with _Rehearsal(module):
            module.load_state_dict(copy.copy(weights), strict=strict)
    except RuntimeError as error:
        lines = str(error).splitlines()
        found = [textwrap.shorten(line, 300) for line in lines[:8]]
        if len(lines) > len(found):
            found.append(f"and {len(lines) - len(found)} more.")
        problem = "\n  ".join(["it does not fit the model, and no weight was changed.", *found])
        raise CheckpointError.about(path, f"{problem}\n{advice}") from None


def _fits(own: Any, saved: Any) -> bool:
    if not isinstance(own, Tensor) or is_lazy(own):
        return True
    return isinstance(saved, Tensor) and not is_lazy(saved) and not saved.is_meta and saved.shape == own.shape


class _Rehearsal(TorchFunctionMode):
    """Skips each copy into the module's tensors."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        tensors = (*module.parameters(), *module.buffers())
        self._storages = {tensor.untyped_storage() for tensor in tensors if is_plain(tensor)}

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and is_plain(args[0]) and args[0].untyped_storage() in self._storages:
            if any(isinstance(source, Tensor) and source.is_meta for source in args[1:]):
                raise RuntimeError("the saved tensor is on the meta device, and has no values")
            return args[0]
        return func(*args, **(kwargs or {}))
