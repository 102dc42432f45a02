"""Perplexity over many batches and ranks."""

import torch
from torch import Tensor
from torchmetrics import Metric


class Perplexity(Metric):
    """The exponential of the masked cross-entropy for each token whose mask is not 0."""

    higher_is_better = False
    full_state_update = False
    total: Tensor
    tokens: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.zeros((), dtype=torch.float32), dist_reduce_fx="sum")
        self.add_state("tokens", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, token_losses: Tensor, mask: Tensor) -> None:
        self.total = self.total + token_losses.sum()
        self.tokens = self.tokens + mask.count_nonzero()

    def compute(self) -> Tensor:
        return perplexity(self.total, self.tokens)


def perplexity(total: Tensor, tokens: Tensor) -> Tensor:
    return (total / tokens.clamp(min=1)).exp()
