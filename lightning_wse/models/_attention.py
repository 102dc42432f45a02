"""Attention, on torch's fused kernels."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_wse._checks import check_choice, check_positive, check_rates, given
from lightning_wse.models._blockwise import BlockMask
from lightning_wse.models._checks import divide
from lightning_wse.models._dtypes import widened
from lightning_wse.models._initializers import InitializerLike, parse_initializer
from lightning_wse.models._masks import additive
from lightning_wse.models._rotary import Rotation
from lightning_wse.models._weights import linear

ATTENTION_TYPES = ("scaled_dot_product", "dot_product")


class MultiheadAttention(nn.Module):
    """Self- or cross-attention over tensors of shape `[batch, sequence, width]`.

    Args:
        embed_dim: Width of the queries and of the result.
        num_heads: Query heads.
        inner_dim: Total width of the query heads. By default `embed_dim`.
        dropout: Dropout on the attention weights.
        num_kv_groups: Key and value heads, each serving a run of consecutive query heads. By default `num_heads`.
        kdim: Width of the keys. By default `embed_dim`.
        vdim: Width of the values. By default `embed_dim`.
        use_projection_bias: Whether queries, keys and values have a bias.
        use_ffn_bias: Whether the output has a bias.
        attention_type: `dot_product` leaves out the division by the square root of the head size.
        scale_qk_dot_by_d: Whether `scaled_dot_product` divides by the head size itself.
        attention_logits_alpha: A further factor on the scores.
        logit_softcapping: Bounds the scores by `c * tanh(score / c)`, before the mask.
        softmax_dtype_fp32: Whether softcapped scores are normalised in fp32. The fused kernels always do so.
        clip_qkv: Bounds the magnitude of the projected queries, keys and values.
        attention_initializer: For the weights.
        output_layer_initializer: For the output's weight instead.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        inner_dim: int | None = None,
        dropout: float = 0.0,
        *,
        num_kv_groups: int | None = None,
        kdim: int | None = None,
        vdim: int | None = None,
        use_projection_bias: bool = False,
        use_ffn_bias: bool = False,
        attention_type: str = "scaled_dot_product",
        scale_qk_dot_by_d: bool = False,
        attention_logits_alpha: float = 1.0,
        logit_softcapping: float | None = None,
        softmax_dtype_fp32: bool = True,
        clip_qkv: float | None = None,
        attention_initializer: InitializerLike = "xavier_uniform",
        output_layer_initializer: InitializerLike | None = None,
    ) -> None:
        super().__init__()
        check_choice("attention_type", attention_type, ATTENTION_TYPES)
        check_rates(dropout=dropout)
        check_positive(**given(logit_softcapping=logit_softcapping, clip_qkv=clip_qkv))
        self.head_size = divide(
            "inner_dim" if inner_dim else "embed_dim", inner_dim or embed_dim, "num_heads", num_heads
        )
        self.heads_a_group = divide("num_heads", num_heads, "num_kv_groups", num_kv_groups or num_heads)
        self.scale = attention_logits_alpha
        if attention_type == "scaled_dot_product":
            self.scale *= self.head_size ** (-1.0 if scale_qk_dot_by_d else -0.5)
        self.dropout_rate = dropout
        self.logit_softcapping = logit_softcapping
        self.softmax_dtype_fp32 = softmax_dtype_fp32
        self.clip_qkv = clip_qkv
        fill = parse_initializer("attention_initializer", attention_initializer)
        fill_output = parse_initializer("output_layer_initializer", output_layer_initializer or fill)
        q_size = num_heads * self.head_size
        kv_size = q_size // self.heads_a_group
        self.proj_q_dense_layer = linear(embed_dim, q_size, bias=use_projection_bias, initializer=fill)
        self.proj_k_dense_layer = linear(kdim or embed_dim, kv_size, bias=use_projection_bias, initializer=fill)
        self.proj_v_dense_layer = linear(vdim or embed_dim, kv_size, bias=use_projection_bias, initializer=fill)
        self.proj_output_dense_layer = linear(q_size, embed_dim, bias=use_ffn_bias, initializer=fill_output)

    def forward(
        self,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        attn_mask: Tensor | BlockMask | None = None,
        key_padding_mask: Tensor | None = None,
        *,
        is_causal: bool = False,
        rotation: Rotation | None = None,
    ) -> Tensor:
        """A mask is added to the scores, or hides the keys where it is True.

        Args:
            q: The queries.
            k: The keys. By default `q`.
            v: The values. By default `k`.
            attn_mask: Broadcasts to `[batch, heads, queries, keys]`.
            key_padding_mask: `[batch, keys]`.
            is_causal: Hides later keys too.
            rotation: Rotary positions, for queries and keys alike.
        """
        k = q if k is None else k
        v = k if v is None else v
        q = self._heads(self.proj_q_dense_layer(q), rotation)
        k = self._heads(self.proj_k_dense_layer(k), rotation)
        v = self._heads(self.proj_v_dense_layer(v), None)
        padding = None if key_padding_mask is None else additive(key_padding_mask, q.dtype)[:, None, None]
        if isinstance(attn_mask, BlockMask):
            result = attn_mask.apply(partial(self._attend, is_causal=False), q, k, v, padding)
        else:
            mask = None if attn_mask is None else additive(attn_mask, q.dtype)
            if padding is not None:
                mask = padding if mask is None else mask + padding
            result = self._attend(q, k, v, mask, is_causal)
        return self.proj_output_dense_layer(result.transpose(1, 2).flatten(-2))

    def _heads(self, x: Tensor, rotation: Rotation | None) -> Tensor:
        if self.clip_qkv is not None:
            x = x.clamp(-self.clip_qkv, self.clip_qkv)
        x = x.unflatten(-1, (-1, self.head_size))
        return (x if rotation is None else rotation.apply(x)).transpose(1, 2)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
        dropout = self.dropout_rate if self.training else 0.0
        grouped = self.heads_a_group > 1
        if mask is None and self.logit_softcapping is None:
            return F.scaled_dot_product_attention(
                q, k, v, None, dropout, is_causal, scale=self.scale, enable_gqa=grouped
            )
        if is_causal:
            future = q.new_full((q.shape[2], k.shape[2]), -torch.inf).triu(1)
            mask = future if mask is None else mask + future
        if grouped:  # CUDA's kernel for masks takes no groups, and its fallback keeps every score.
            k, v = k.repeat_interleave(self.heads_a_group, dim=1), v.repeat_interleave(self.heads_a_group, dim=1)
        if self.logit_softcapping is None:
            return F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=self.scale)
        scores = softcap(q * self.scale @ k.mT, self.logit_softcapping)
        if self.softmax_dtype_fp32:
            scores = widened(scores)
        if mask is None:
            return F.dropout(scores.softmax(-1), dropout).to(v.dtype) @ v
        # A query that sees no key gets 0, as from the fused kernels, and not NaN.
        blind = mask.isneginf().all(dim=-1, keepdim=True)
        weights = (scores + mask.masked_fill(blind, 0)).softmax(-1)
        return (F.dropout(weights, dropout).to(v.dtype) @ v).masked_fill(blind, 0)


def softcap(x: Tensor, bound: float) -> Tensor:
    return (x / bound).tanh() * bound
