"""Causal self-attention."""

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_wse.models._initializers import Initializer
from lightning_wse.models._rotary import Rotation, rotate
from lightning_wse.models._weights import linear


class SelfAttention(nn.Module):
    """Each of the `num_kv_groups` key and value heads serves a run of consecutive query heads."""

    def __init__(
        self,
        *,
        hidden_size: int,
        num_heads: int,
        num_kv_groups: int,
        head_size: int,
        scale: float,
        dropout_rate: float,
        projection_bias: bool,
        output_bias: bool,
        initializer: Initializer,
        output_initializer: Initializer,
    ) -> None:
        super().__init__()
        self.head_size = head_size
        self.grouped = num_kv_groups != num_heads
        self.scale = scale
        self.dropout_rate = dropout_rate
        q_size, kv_size = num_heads * head_size, num_kv_groups * head_size
        self.proj_q_dense_layer = linear(hidden_size, q_size, bias=projection_bias, initializer=initializer)
        self.proj_k_dense_layer = linear(hidden_size, kv_size, bias=projection_bias, initializer=initializer)
        self.proj_v_dense_layer = linear(hidden_size, kv_size, bias=projection_bias, initializer=initializer)
        self.proj_output_dense_layer = linear(q_size, hidden_size, bias=output_bias, initializer=output_initializer)

    def forward(self, x: Tensor, rotation: Rotation | None) -> Tensor:
        heads = (-1, self.head_size)
        q = self.proj_q_dense_layer(x).unflatten(-1, heads)
        k = self.proj_k_dense_layer(x).unflatten(-1, heads)
        v = self.proj_v_dense_layer(x).unflatten(-1, heads)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        attended = F.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            dropout_p=self.dropout_rate if self.training else 0.0,
            is_causal=True,
            scale=self.scale,
            enable_gqa=self.grouped,
        )
        return self.proj_output_dense_layer(attended.transpose(1, 2).flatten(-2))
