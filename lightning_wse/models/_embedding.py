"""Token and position tables."""

import torch
from torch import Tensor, nn

from lightning_wse.models._initializers import Initializer
from lightning_wse.models._weights import table


class LearnedPositions(nn.Module):
    def __init__(self, *, positions: int, hidden_size: int, initializer: Initializer) -> None:
        super().__init__()
        self.embed = table(positions, hidden_size, initializer=initializer)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.embed(torch.arange(input_ids.shape[1], device=input_ids.device))


class EmbeddingLayer(nn.Module):
    """Looks tokens up, and adds their positions if `learned_positions` gives the length of a table."""

    def __init__(
        self, *, vocab_size: int, hidden_size: int, learned_positions: int | None, initializer: Initializer
    ) -> None:
        super().__init__()
        self.word_embeddings = table(vocab_size, hidden_size, initializer=initializer)
        self.position_embeddings = (
            LearnedPositions(positions=learned_positions, hidden_size=hidden_size, initializer=initializer)
            if learned_positions
            else None
        )

    def forward(self, input_ids: Tensor) -> Tensor:
        try:
            x = self.word_embeddings(input_ids)
        except IndexError as error:
            # Explained after the fact, because checking first would make a GPU wait at every step.
            raise ValueError(
                f"input_ids run from {int(input_ids.min())} to {int(input_ids.max())}, but vocab_size is "
                f"{self.word_embeddings.num_embeddings}. Use the vocab_size of the tokenizer that made the data."
            ) from error
        return x if self.position_embeddings is None else x + self.position_embeddings(input_ids)
