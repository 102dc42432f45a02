"""Which of torch's operations are matrix products, and which of their arguments they multiply."""

import functools
from typing import Any

import torch

aten = torch.ops.aten

_PLACES = {
    **dict.fromkeys((aten.mm, aten.bmm, aten.mv, aten._grouped_mm, aten.convolution), (0, 1)),
    **dict.fromkeys((aten.addmm, aten.baddbmm, aten.addbmm, aten.addmv), (1, 2)),
    aten.convolution_backward: (0, 1, 2),
}
# Made of those, and of others.
COMPOSITES = frozenset(
    getattr(aten, name)
    for name in """linear matmul linalg_matmul einsum tensordot inner conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d _convolution_mode scaled_dot_product_attention
    _scaled_dot_product_attention_math""".split()  # noqa: SIM905
)


@functools.cache
def is_attention(func: Any) -> bool:
    """One of the fused kernels, forward or backward."""
    return func.__name__.startswith("_scaled_dot_product_") and func.overloadpacket not in COMPOSITES


@functools.cache
def operands_of(func: Any) -> tuple[int, ...]:
    if not func.__name__.endswith(".default"):
        return ()
    if is_attention(func):
        return (0, 1, 2, 3) if "backward" in func.__name__ else (0, 1, 2)
    return _PLACES.get(func.overloadpacket, ())
