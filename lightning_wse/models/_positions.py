"""Position encodings that are added, to the embeddings or to the attention scores."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_wse._checks import check_positive, check_sizes
from lightning_wse.models._initializers import InitializerLike, parse_initializer
from lightning_wse.models._weights import table


class LearnedPositionEmbeddingLayer(nn.Module):
    """Maps positions to the rows of a trained table."""

    def __init__(
        self, max_position_embeddings: int, embedding_size: int, *, initializer: InitializerLike = "xavier_uniform"
    ) -> None:
        super().__init__()
        self.embed = table(
            max_position_embeddings, embedding_size, initializer=parse_initializer("initializer", initializer)
        )

    def forward(self, positions: Tensor) -> Tensor:
        return self.embed(positions)


class FixedPositionEmbeddingLayer(nn.Module):
    """Maps positions to sines in the even channels and cosines in the odd ones."""

    def __init__(self, max_position_embeddings: int, embedding_size: int) -> None:
        super().__init__()
        pairs = embedding_size // 2
        frequencies = 10000.0 ** (-torch.arange(pairs, dtype=torch.float64) / max(pairs - 1, 1))
        angles = torch.arange(max_position_embeddings)[:, None] * frequencies
        waves = F.pad(torch.stack((angles.sin(), angles.cos()), dim=-1).flatten(1), (0, embedding_size % 2))
        self.fpe = nn.Parameter(waves.to(torch.get_default_dtype()), requires_grad=False)

    def forward(self, positions: Tensor) -> Tensor:
        return F.embedding(positions, self.fpe)


def alibi_slopes(num_heads: int) -> list[list[float]]:
    power = 1 << (num_heads.bit_length() - 1)
    steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * power, 2)][:num_heads]
    return [[2 ** (-4 * step / power)] for step in steps]


class AlibiPositionEmbeddingLayer(nn.Module):
    """Maps the positions of queries and keys to a bias, `[heads, queries, keys]`, that falls with their distance.

    Args:
        num_heads: Attention heads, each with a slope of its own.
        alibi_trainable_slopes: Whether the slopes start at random and are trained.
        scaling_factor: Divides the distances.
    """

    def __init__(self, num_heads: int, *, alibi_trainable_slopes: bool = False, scaling_factor: float = 1.0) -> None:
        super().__init__()
        check_sizes(num_heads=num_heads)
        check_positive(scaling_factor=scaling_factor)
        self.scaling_factor = scaling_factor
        slopes = torch.tensor(alibi_slopes(num_heads))
        if alibi_trainable_slopes:
            nn.init.xavier_uniform_(slopes)
        self.slopes = nn.Parameter(slopes, requires_grad=alibi_trainable_slopes)

    def forward(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        distances = (query_positions[:, None] - key_positions).abs().float()
        return self.slopes[:, :, None] * (distances / -self.scaling_factor)


class RelativePositionEmbeddingLayer(nn.Module):
    """Maps the positions of queries and keys to T5's trained bias, `[heads, queries, keys]`.

    Args:
        num_heads: Attention heads.
        num_relative_attention_buckets: Half hold one distance each, and the rest ever wider ranges.
        max_relative_positions: Distances from here on share the last bucket.
        bidirectional_relative_attention: Whether later keys get half of the buckets.
        initializer: For the table.
    """

    def __init__(
        self,
        num_heads: int,
        *,
        num_relative_attention_buckets: int = 32,
        max_relative_positions: int = 128,
        bidirectional_relative_attention: bool = False,
        initializer: InitializerLike = "xavier_uniform",
    ) -> None:
        super().__init__()
        self.bidirectional = bidirectional_relative_attention
        self.buckets_a_side = num_relative_attention_buckets // (2 if self.bidirectional else 1)
        self.max_distance = max_relative_positions
        if not 1 <= self.buckets_a_side // 2 < max_relative_positions:
            raise ValueError(
                f"num_relative_attention_buckets is {num_relative_attention_buckets}; each direction needs at least 2, "
                f"and fewer than {2 * max_relative_positions}."
            )
        self.relative_attention_bias = table(
            num_relative_attention_buckets, num_heads, initializer=parse_initializer("initializer", initializer)
        )

    def forward(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        behind = query_positions[:, None] - key_positions
        distances = behind.abs() if self.bidirectional else behind.clamp(min=0)
        exact = self.buckets_a_side // 2
        way = (distances.clamp(min=exact).float() / exact).log() / math.log(self.max_distance / exact)
        ranges = (exact + (way * (self.buckets_a_side - exact)).long()).clamp(max=self.buckets_a_side - 1)
        buckets = torch.where(distances < exact, distances, ranges)
        if self.bidirectional:
            buckets = buckets + (behind < 0) * self.buckets_a_side
        return self.relative_attention_bias(buckets).permute(2, 0, 1)
