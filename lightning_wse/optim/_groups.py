"""Which parameters decay, which Muon takes, and how fast each learns."""

from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from lightning_wse.streaming._optimizer import Group

_UNDECAYED = ("LayerNorm", "RMSNorm", "RmsNorm", "Embedding")
_HEADS = ("lm_head", "embed_out")


def decay_groups(model: nn.Module) -> list[Group]:
    """The trainable parameters, in a group that decays and one that does not. An empty group is left out.

    Exempt are names that end in `bias`, and all within a layer whose class has `LayerNorm`, `RMSNorm`, `RmsNorm` or
    `Embedding` in its name.
    """
    exempt = undecayed(model)
    trainable = [each for each in model.parameters() if each.requires_grad]
    groups: list[Group] = [
        {"params": [each for each in trainable if each not in exempt]},
        {"params": [each for each in trainable if each in exempt], "weight_decay": 0.0},
    ]
    return [each for each in groups if each["params"]]


def undecayed(model: nn.Module) -> set[Tensor]:
    _, *parts = model.modules()
    layers = [each for each in parts if any(word in type(each).__name__ for word in _UNDECAYED)]
    biases = {each for name, each in model.named_parameters() if name.endswith("bias")}
    return biases | {parameter for each in layers for parameter in each.parameters()}


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """The trainable matrices of linear layers, adapters too, without the output head and whatever is also a table."""
    layers = [
        each
        for name, each in model.named_modules()
        if (isinstance(each, nn.Linear) or type(each).__name__ == "Conv1D") and name.rpartition(".")[2] not in _HEADS
    ]
    own = (each for layer in layers for each in layer.parameters(recurse=False))
    return {each for each in own if each.dim() == 2 and each.requires_grad} - undecayed(model)


def rate_factors(model: nn.Module) -> dict[Tensor, float]:
    """Each parameter's under muP, or none if all learn at one rate."""
    defined: Any = getattr(model, "lr_adjustment_groups", dict)().values()
    rules = [(glob, factor) for globs, factor in defined for glob in globs if factor != 1]
    named = model.named_parameters() if rules else ()
    return {each: next((by for glob, by in rules if fnmatchcase(name, glob)), 1.0) for name, each in named}
