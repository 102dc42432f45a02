"""What the routers of one forward pass chose: the load-balancing loss, and its statistics."""

import math

import torch
from torch import Tensor

from lightning_wse._summaries import summarize_scalar, wanted

_ENTROPY_EPSILON = 1e-5  # With this one, Model Zoo's logged values come out.


class Routing:
    """Made for one forward pass and handed to each `SparseMoEBlock`, which records its choices here.

    Args:
        input_ids: The tokens, `[batch, sequence]`, which hash routing needs.
        mask: The weight of each token in the load. By default 1.
    """

    def __init__(self, input_ids: Tensor, mask: Tensor | None = None) -> None:
        self.input_ids = input_ids
        weights = (torch.ones_like(input_ids) if mask is None else mask).float()
        totals = weights.sum(dim=1, keepdim=True)
        self._weights = (weights / totals.masked_fill(totals == 0, 1))[..., None]
        # For each layer, `[batch, experts]`.
        self._shares: list[Tensor] = []
        self._scores: list[Tensor] = []
        # Set after the forward pass, since backward may run a block again.
        self._is_complete = False

    def record(self, scores: Tensor, chosen: Tensor) -> None:
        """`scores` is `[batch, sequence, experts]`, and `chosen` holds `top_k` indices into its last axis."""
        shares = (torch.zeros_like(scores).scatter(-1, chosen, 1.0) * self._weights).sum(dim=1)
        means = (scores * self._weights).sum(dim=1)
        if self._is_complete:  # Only now, since a recomputed block has to save the same tensors again.
            return
        if wanted():
            summarize_scalar(f"expert_stats/entropy_l{len(self._scores)}", _relative_entropy(scores.detach().float()))
        self._shares.append(shares)
        self._scores.append(means)

    def load_balancing_loss(self, coefficient: float) -> Tensor:
        """The term to add to the loss. It is least when each sequence spreads evenly over the experts."""
        shares, scores = torch.stack(self._shares).mean(dim=0), torch.stack(self._scores).mean(dim=0)
        loss = coefficient * shares.shape[1] ** 2 * (shares * scores).mean()
        if wanted():
            for expert, (share, score) in enumerate(zip(shares.mean(dim=0), scores.mean(dim=0), strict=True)):
                summarize_scalar(f"expert_stats/tokens_per_expert/expert_{expert}", share)
                summarize_scalar(f"expert_stats/router_prob_per_expert/expert_{expert}", score)
            summarize_scalar("expert_stats/load_balance_loss", loss)
        return loss


def _relative_entropy(scores: Tensor) -> Tensor:
    # Sigmoid and Sinkhorn scores do not sum to 1.
    probabilities = torch.nn.functional.normalize(scores, p=1, dim=-1)
    entropy = -(probabilities * (probabilities + _ENTROPY_EPSILON).log()).sum(dim=-1)
    return entropy.mean() / math.log(max(scores.shape[-1], 2))
