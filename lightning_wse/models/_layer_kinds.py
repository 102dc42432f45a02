"""Recognizes the linear layers of torch and of transformers."""

from torch import nn


def is_conv1d(layer: nn.Module) -> bool:
    """transformers' linear layer for GPT-2, whose weight is transposed."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def is_linear(layer: nn.Module) -> bool:
    """Not a subclass that computes something else."""
    return type(layer).forward is nn.Linear.forward or is_conv1d(layer)
