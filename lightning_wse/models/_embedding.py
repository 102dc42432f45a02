"""Token and position tables."""

import torch
from torch import Tensor, nn

from lightning_wse._checks import check_choice, check_sizes
from lightning_wse.models._checks import check_indices
from lightning_wse.models._initializers import InitializerLike, parse_initializer
from lightning_wse.models._positions import FixedPositionEmbeddingLayer, LearnedPositionEmbeddingLayer
from lightning_wse.models._weights import table


class EmbeddingLayer(nn.Module):
    """Looks tokens up, and adds their positions.

    Args:
        vocab_size: Number of token ids.
        embedding_size: Width of the result.
        max_position_embeddings: Rows of the position table.
        position_embedding_type: `learned`, `fixed` (sinusoids) or None.
        position_embed_helper: An encoding that acts in attention instead. It is only kept here, where Model Zoo's
            checkpoints have it.
        initializer: For the trained tables.
    """

    def __init__(
        self,
        vocab_size: int,
        embedding_size: int,
        *,
        max_position_embeddings: int = 1024,
        position_embedding_type: str | None = "learned",
        position_embed_helper: nn.Module | None = None,
        initializer: InitializerLike = "xavier_uniform",
    ) -> None:
        super().__init__()
        check_sizes(
            vocab_size=vocab_size, embedding_size=embedding_size, max_position_embeddings=max_position_embeddings
        )
        check_choice("position_embedding_type", position_embedding_type, ("learned", "fixed", None))
        fill = parse_initializer("initializer", initializer)
        self.vocab_size = vocab_size
        self.max_position_embeddings = max_position_embeddings
        self.word_embeddings = table(vocab_size, embedding_size, initializer=fill)
        positions: nn.Module | None = None
        if position_embedding_type == "learned":
            positions = LearnedPositionEmbeddingLayer(max_position_embeddings, embedding_size, initializer=fill)
        elif position_embedding_type == "fixed":
            positions = FixedPositionEmbeddingLayer(max_position_embeddings, embedding_size)
        self.position_embeddings = positions
        self.position_embed_helper = position_embed_helper

    def forward(self, input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:
        check_indices("input_ids", input_ids, "vocab_size", self.vocab_size)
        x = self.word_embeddings(input_ids)
        if self.position_embeddings is None:
            return x
        if position_ids is None:
            check_length(input_ids.shape[-1], self.max_position_embeddings)
            position_ids = torch.arange(input_ids.shape[-1], device=input_ids.device)
        else:
            check_indices("position_ids", position_ids, "max_position_embeddings", self.max_position_embeddings)
        return x + self.position_embeddings(position_ids)


def check_length(length: int, max_position_embeddings: int) -> None:
    if length > max_position_embeddings:
        raise ValueError(
            f"The sequences have {length} tokens, but max_position_embeddings is {max_position_embeddings}. "
            "Raise it, or use shorter sequences."
        )
