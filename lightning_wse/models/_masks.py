"""Which keys a query sees, as numbers to add to the attention scores."""

import torch
from torch import Tensor


def create_attention_mask(
    positions: Tensor,
    *,
    causal: bool = True,
    sliding_window_length: int | None = None,
    sink_tokens: int | None = None,
    attention_span: Tensor | None = None,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """A self-attention mask, `[batch or 1, heads or 1, sequence, sequence]`, with minus infinity on hidden keys.

    Args:
        positions: 0 to the length of the sequence, on the device.
        causal: Whether later keys are hidden.
        sliding_window_length: Hides the keys that are at least this far away.
        sink_tokens: So many keys at the start stay visible outside the window.
        attention_span: For packed rows, `[batch, sequence]`: how many tokens follow each one in its document.
            Hides the other documents.
        bias: `[heads, sequence, sequence]`, for the visible keys. Otherwise they get 0.
        dtype: That of the queries.
    """
    window, sinks = sliding_window_length, sink_tokens or 0
    return mask_between(
        positions, positions, causal=causal, window=window, sinks=sinks, span=attention_span, bias=bias, dtype=dtype
    )


def mask_between(
    queries: Tensor,
    key: Tensor,
    *,
    causal: bool = True,
    window: int | None,
    sinks: int,
    span: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The part of a mask for some positions of queries and of keys. ``span`` is that of the keys."""
    query = queries[:, None]
    hidden = key > query if causal else torch.zeros_like(key, dtype=torch.bool).expand(len(query), -1)
    if window is not None:
        far = (key <= query - window) | (key >= query + window)
        hidden = hidden | (far & (key >= sinks))
    if span is not None:
        ended = query > (key + span)[:, None, None]
        hidden = hidden | ended if causal else hidden | ended | ended.mT
    visible = key.new_zeros((1, 1, 1, 1), dtype=dtype) if bias is None else bias[None].to(dtype)
    return torch.where(hidden, -torch.inf, visible).contiguous()


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """In a boolean mask True hides a key, as in `torch.nn.MultiheadAttention`."""
    if mask.is_floating_point():
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask.bool(), -torch.inf)
