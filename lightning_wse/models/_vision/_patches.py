"""From an image to a sequence."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_wse._checks import check_choice, check_rates, check_sizes
from lightning_wse.models._checks import divide
from lightning_wse.models._initializers import Initializer, InitializerLike, parse_initializer
from lightning_wse.models._weights import linear, table


def sides(name: str, size: int | Sequence[int]) -> tuple[int, int]:
    """Height and width."""
    both: Any = size if isinstance(size, list | tuple) else [size, size]
    if len(both) != 2:
        raise ValueError(f"{name} must be a height and a width, not {size!r}.")
    for each in both:
        check_sizes(**{name: each})
    return both[0], both[1]


class PatchEmbedding(nn.Module):
    """Maps `[batch, channels, height, width]` to `[batch, tokens, hidden_size]`, with the patches row by row.

    The arguments are those of `ViTConfig`. `initializer` is for the projection and the learned positions.
    """

    def __init__(
        self,
        image_size: int | Sequence[int],
        patch_size: int | Sequence[int],
        num_channels: int,
        hidden_size: int,
        *,
        position_embedding_type: str | None = "learned",
        prepend_cls_token: bool = False,
        use_conv_patchified_embedding: bool = False,
        use_embed_proj_bias: bool = True,
        use_post_embed_layer_norm: bool = False,
        layer_norm_epsilon: float = 1e-5,
        embedding_dropout_rate: float = 0.0,
        initializer: InitializerLike = "xavier_uniform",
    ) -> None:
        super().__init__()
        check_sizes(num_channels=num_channels, hidden_size=hidden_size)
        check_rates(embedding_dropout_rate=embedding_dropout_rate)
        check_choice("position_embedding_type", position_embedding_type, ("learned", "fixed", None))
        size, self.patch_size = sides("image_size", image_size), sides("patch_size", patch_size)
        rows, columns = (divide("image_size", a, "patch_size", b) for a, b in zip(size, self.patch_size, strict=True))
        self.image_shape, self.grid, self.num_patches = (num_channels, *size), (rows, columns), rows * columns
        fill = parse_initializer("initializer", initializer)
        self.cls_embedding = nn.Parameter(torch.zeros(hidden_size)) if prepend_cls_token else None
        self.linear_proj: nn.Conv2d | nn.Linear
        if use_conv_patchified_embedding:
            self.linear_proj = _convolution(num_channels, hidden_size, self.patch_size, use_embed_proj_bias, fill)
        else:
            values = num_channels * self.patch_size[0] * self.patch_size[1]
            self.linear_proj = linear(values, hidden_size, bias=use_embed_proj_bias, initializer=fill)
        self.position_embeddings: nn.Embedding | None = None
        if position_embedding_type == "learned":
            self.position_embeddings = table(self.num_patches + prepend_cls_token, hidden_size, initializer=fill)
        elif position_embedding_type == "fixed":
            waves = F.pad(_waves(rows, columns, hidden_size), (0, 0, int(prepend_cls_token), 0))
            self.position_embeddings = nn.Embedding.from_pretrained(waves.to(torch.get_default_dtype()))
        self.post_embed_ln = nn.LayerNorm(hidden_size, layer_norm_epsilon) if use_post_embed_layer_norm else None
        self.dropout = nn.Dropout(embedding_dropout_rate)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1:] != self.image_shape or not images.is_floating_point():
            raise ValueError(
                f"The model takes floating-point images of {list(self.image_shape)} (channels, height, width); found "
                f"a batch of {list(images.shape)} in {images.dtype}. Make the data's size and the model's agree."
            )
        images = images.to(self.linear_proj.weight.dtype)
        if isinstance(self.linear_proj, nn.Conv2d):
            x = self.linear_proj(images).flatten(2).mT
        else:
            # A patch's values run by row, column and then channel.
            patches = images.unflatten(3, (self.grid[1], -1)).unflatten(2, (self.grid[0], -1))
            x = self.linear_proj(patches.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2))
        if self.cls_embedding is not None:
            x = torch.cat([self.cls_embedding.expand(len(x), 1, -1), x], 1)
        if self.position_embeddings is not None:
            x = x + self.position_embeddings(torch.arange(x.shape[1], device=x.device))
        return self.dropout(x if self.post_embed_ln is None else self.post_embed_ln(x))


def _convolution(channels: int, width: int, patch: tuple[int, int], bias: bool, fill: Initializer) -> nn.Conv2d:
    """Built in the way of `linear`, and filled as that layer would be."""
    layer = nn.Conv2d(channels, width, patch, patch, bias=False, device="meta")
    layer.weight = nn.Parameter(torch.empty(layer.weight.shape))
    if not layer.weight.is_meta:
        fill(layer.weight.detach().view(width, -1))
    if bias:
        layer.bias = nn.Parameter(torch.zeros(width))
    return layer


def _waves(rows: int, columns: int, width: int) -> Tensor:
    """Sines and cosines of each patch's column, and then of its row."""
    if width % 4:
        raise ValueError(f"Fixed positions need a hidden_size that is a multiple of 4, not {width}.")
    frequencies = 10000.0 ** (-4 * torch.arange(width // 4, dtype=torch.float64) / width)
    index = torch.arange(rows * columns)[:, None]
    across, down = index % columns * frequencies, index // columns * frequencies
    return torch.cat([across.sin(), across.cos(), down.sin(), down.cos()], 1)
