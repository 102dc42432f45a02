"""Masks, and the state of the algorithms, as parts of a checkpoint."""

from collections.abc import Container, Mapping
from typing import Any

from torch import Tensor

from lightning_wse._checks import wrong_version
from lightning_wse.sparsity._kernels import Choice
from lightning_wse.sparsity._linear import Linears
from lightning_wse.sparsity._sparsifier import Sparsifier

KEY, VERSION = "sparsity", 1
# A Lightning checkpoint has the masks under this key, and a Model Zoo one beside the weights, with that suffix.
MASKS, SUFFIX = "sparsity_masks", "_mask"
_PREFIX = "model."


def masks_among(weights: Mapping[str, Any], own: Container[str]) -> dict[str, Any]:
    """By the name of their weight. ``own`` has the model's names, which may also end like a mask's."""
    names = (name.removesuffix(SUFFIX) for name in weights if name.endswith(SUFFIX) and name not in own)
    return {name: weights[name + SUFFIX] for name in names if name in weights}


def masks_in(checkpoint: Mapping[str, Any], own: Container[str]) -> dict[str, Tensor]:
    """Under the model's names, which may have a prefix more or less."""
    saved = checkpoint.get(MASKS) or masks_among(checkpoint.get("model", {}), own)
    spellings = {name: (name, _PREFIX + name, name.removeprefix(_PREFIX)) for name in saved}
    return {next((each for each in spellings[name] if each in own), name): mask for name, mask in saved.items()}


def entry_of(sparsifier: Sparsifier, linears: Linears) -> dict[str, Any]:
    unfinished = {name: own.dense_gradient for name, own in sparsifier.weights.items() if not own.is_sharded}
    return {
        "version": VERSION,
        "step": sparsifier.step,
        "seed": sparsifier.seed,
        "kernels": {name: [*choice, density] for name, (choice, density) in linears.choices.items()},
        # Inside an accumulation that ends with an update.
        "dense_gradients": {name: each for name, each in unfinished.items() if each is not None},
    }


def restore(sparsifier: Sparsifier, linears: Linears, entry: Any) -> None:
    if isinstance(entry, list):  # Model Zoo's own, with an item for each algorithm.
        sparsifier.step = max([0, *(int(each.get("step", 0)) for each in entry)])
    elif entry is not None:
        if entry.get("version") != VERSION:
            raise ValueError(wrong_version(f"The checkpoint's {KEY!r} entry", entry.get("version"), VERSION))
        sparsifier.step, sparsifier.seed = entry["step"], entry["seed"]
        linears.choices = {name: (Choice(*map(bool, flags)), at) for name, (*flags, at) in entry["kernels"].items()}
        for name, own in sparsifier.weights.items():
            saved = entry["dense_gradients"].get(name)
            own.dense_gradient = None if saved is None else saved.clone()
