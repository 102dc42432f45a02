"""Encoder and decoder blocks, and their stacks. Tensors are `[batch, sequence, width]`."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_wse._checks import check_rates, check_sizes
from lightning_wse.models._attention import MultiheadAttention
from lightning_wse.models._blockwise import BlockMask
from lightning_wse.models._feed_forward import FeedForwardNetwork
from lightning_wse.models._norms import get_norm
from lightning_wse.models._parts import LONG, is_observed, recomputed
from lightning_wse.models._rotary import Rotation
from lightning_wse.models._routing import Routing

_Branch = Callable[[Tensor], Tensor]


class _Block(nn.Module):
    ffn: nn.Module

    def __init__(self, dropout: float, norm_first: bool) -> None:
        super().__init__()
        check_rates(dropout=dropout)
        self.norm_first = norm_first
        self.dropout = nn.Dropout(dropout)

    def _add(self, x: Tensor, branch: _Branch, norm: nn.Module, post_norm: nn.Module | None = None) -> Tensor:
        if not self.norm_first:
            return norm(x + self.dropout(branch(x)))
        change = self.dropout(branch(norm(x)))
        # Under autocast a branch ends in 16 bits, which torch's RMSNorm warns about beside an fp32 weight.
        return x + (change if post_norm is None else post_norm(change.to(x.dtype)))

    def _feed_forward(self, routing: Routing | None) -> _Branch:
        return self.ffn if routing is None else partial(self.ffn, routing=routing)


class TransformerEncoderLayer(_Block):
    """Attention in both directions, then feed-forward, each on a residual branch.

    The arguments are those of `TransformerDecoderLayer`.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str = "gelu",
        *,
        norm_type: str = "layernorm",
        layer_norm_eps: float = 1e-5,
        norm_first: bool = False,
        self_attn: nn.Module | None = None,
        ffn: nn.Module | None = None,
    ) -> None:
        super().__init__(dropout, norm_first)
        self.self_attn = self_attn or MultiheadAttention(d_model, nhead, dropout=dropout)
        self.norm1, self.norm2 = (get_norm(norm_type)(d_model, eps=layer_norm_eps) for _ in range(2))
        self.ffn = ffn or FeedForwardNetwork(d_model, [dim_feedforward, d_model], [activation, None], [dropout, None])

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        *,
        rotation: Rotation | None = None,
        routing: Routing | None = None,
    ) -> Tensor:
        attend = partial(self.self_attn, attn_mask=src_mask, key_padding_mask=src_key_padding_mask, rotation=rotation)
        return self._add(self._add(src, attend, self.norm1), self._feed_forward(routing), self.norm2)


class TransformerDecoderLayer(_Block):
    """Causal attention, attention to an encoder's output, and feed-forward, each on a residual branch.

    Args:
        d_model: Width of the residual stream.
        nhead: Attention heads.
        dim_feedforward: Width of the feed-forward network.
        dropout: Dropout on each branch, and inside the parts that are not given.
        activation: Of the feed-forward network.
        norm_type: The kind of every norm.
        layer_norm_eps: Epsilon of every norm.
        norm_first: Whether a norm comes before each branch, and not after each sum.
        norm_first_sandwich: Whether self-attention and feed-forward also have a norm after their dropout.
        add_cross_attention: Whether the block attends to `memory`.
        parallel: Whether self-attention and feed-forward both read the block's input.
        use_untied_layer_norm: Whether each of the two then has a norm of its own.
        self_attn: Replaces the plain `MultiheadAttention`, which has no biases.
        multihead_attn: Replaces the one for `memory`.
        ffn: Replaces the plain `FeedForwardNetwork`, for example by a `SparseMoEBlock`.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str = "gelu",
        *,
        norm_type: str = "layernorm",
        layer_norm_eps: float = 1e-5,
        norm_first: bool = False,
        norm_first_sandwich: bool = False,
        add_cross_attention: bool = True,
        parallel: bool = False,
        use_untied_layer_norm: bool = False,
        self_attn: nn.Module | None = None,
        multihead_attn: nn.Module | None = None,
        ffn: nn.Module | None = None,
    ) -> None:
        super().__init__(dropout, norm_first)
        if (parallel or norm_first_sandwich) and not norm_first:
            raise ValueError("parallel and norm_first_sandwich need norm_first=True.")
        if parallel and (add_cross_attention or norm_first_sandwich):
            raise ValueError("parallel needs add_cross_attention=False and norm_first_sandwich=False.")
        if multihead_attn is not None and not add_cross_attention:
            raise ValueError("multihead_attn needs add_cross_attention=True.")
        norm = partial(get_norm(norm_type), d_model, eps=layer_norm_eps)
        attention = partial(MultiheadAttention, d_model, nhead, dropout=dropout)
        self.parallel = parallel
        # Model Zoo's order of registration, by which its checkpoints number optimizer state.
        self.self_attn = self_attn or attention()
        self.norm1 = norm()
        self.norm3 = norm() if use_untied_layer_norm or not parallel else None
        self.norm1_post = norm() if norm_first_sandwich else None
        self.norm3_post = norm() if norm_first_sandwich else None
        self.multihead_attn = (multihead_attn or attention()) if add_cross_attention else None
        self.norm2 = norm() if add_cross_attention else None
        self.ffn = ffn or FeedForwardNetwork(d_model, [dim_feedforward, d_model], [activation, None], [dropout, None])

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor | None = None,
        tgt_mask: Tensor | BlockMask | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        *,
        rotation: Rotation | None = None,
        routing: Routing | None = None,
        recompute: bool = False,
    ) -> Tensor:
        """Self-attention is causal without a `tgt_mask`. With one, the mask alone decides.

        With `recompute`, only each branch's input is saved, and backward computes the rest again.
        """
        if (memory is None) != (self.multihead_attn is None):
            raise ValueError("Pass memory to a block that has add_cross_attention=True, and to no other.")
        attend = partial(
            self.self_attn,
            attn_mask=tgt_mask,
            key_padding_mask=tgt_key_padding_mask,
            is_causal=tgt_mask is None,
            rotation=rotation,
        )
        feed_forward = self._feed_forward(routing)
        run: Callable[[_Branch, Tensor], Tensor] = recomputed if recompute else _call
        if self.parallel:
            normed = self.norm1(tgt)
            attended = self.dropout(run(attend, normed))
            fed = self._by_position(run, feed_forward, normed if self.norm3 is None else self.norm3(tgt))
            return tgt + attended + self.dropout(fed)
        x = run(partial(self._add, branch=attend, norm=self.norm1, post_norm=self.norm1_post), tgt)
        if self.multihead_attn is not None and self.norm2 is not None:
            cross = partial(
                self.multihead_attn, k=memory, attn_mask=memory_mask, key_padding_mask=memory_key_padding_mask
            )
            x = run(partial(self._add, branch=cross, norm=self.norm2), x)
        assert self.norm3 is not None
        return self._by_position(
            run, partial(self._add, branch=feed_forward, norm=self.norm3, post_norm=self.norm3_post), x
        )

    def _by_position(self, run: Callable[[_Branch, Tensor], Tensor], branch: _Branch, x: Tensor) -> Tensor:
        """The shape alone decides on parts, so that recomputation changes no result. Experts see whole rows."""
        splits = x.shape[1] > LONG and type(self.ffn) is FeedForwardNetwork and not x.is_meta
        if not splits or is_observed(self.ffn, self.norm3, self.norm3_post, self.dropout):
            return run(branch, x)
        return torch.cat([run(branch, part) for part in x.split(LONG, 1)], 1)


def _call(branch: _Branch, x: Tensor) -> Tensor:
    return branch(x)


_Layers = nn.Module | Callable[[int], nn.Module]
_Masks = Tensor | Sequence[Tensor | BlockMask | None] | None


class _Stack(nn.Module):
    def __init__(self, layer: _Layers, num_layers: int, norm: nn.Module | None) -> None:
        super().__init__()
        check_sizes(num_layers=num_layers)
        self.layers = nn.ModuleList(
            copy.deepcopy(layer) if isinstance(layer, nn.Module) else layer(index) for index in range(num_layers)
        )
        self.norm = norm

    def _run(self, x: Tensor, mask_name: str, masks: _Masks, **others: Any) -> Tensor:
        each = masks if isinstance(masks, Sequence) else [masks] * len(self.layers)
        for layer, mask in zip(self.layers, each, strict=True):
            x = layer(x, **{mask_name: mask}, **others)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """Encoder blocks in a row. The arguments are those of `TransformerDecoder`."""

    def __init__(self, encoder_layer: _Layers, num_layers: int, norm: nn.Module | None = None) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(self, src: Tensor, mask: _Masks = None, **others: Any) -> Tensor:
        """`mask` may be a list, with one for each block. Other arguments go to every block."""
        return self._run(src, "src_mask", mask, **others)


class TransformerDecoder(_Stack):
    """Decoder blocks in a row.

    Args:
        decoder_layer: A function from the index to a new block; or a block to copy, weights and all.
        num_layers: Number of blocks.
        norm: Follows the last block.
    """

    def __init__(self, decoder_layer: _Layers, num_layers: int, norm: nn.Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(self, tgt: Tensor, memory: Tensor | None = None, tgt_mask: _Masks = None, **others: Any) -> Tensor:
        """`tgt_mask` may be a list, with one for each block. Other arguments go to every block."""
        return self._run(tgt, "tgt_mask", tgt_mask, memory=memory, **others)
