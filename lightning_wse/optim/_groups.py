"""Levanter's rules for which parameters decay, and which Muon takes."""

from torch import Tensor, nn

from lightning_wse.streaming._optimizer import Group

_UNDECAYED = ("LayerNorm", "RMSNorm", "RmsNorm", "Embedding")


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
    """The weights of linear layers, without the output head and whatever is also a table."""
    layers = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear)}
    heads = {each for name, each in layers.items() if name.rpartition(".")[2] in ("lm_head", "embed_out")}
    return {each.weight for each in layers.values() if each not in heads} - undecayed(model)
