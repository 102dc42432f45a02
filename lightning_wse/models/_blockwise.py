"""Causal attention over a long sequence, a block of queries at a time, with no mask of the length squared."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_wse.models._masks import mask_between
from lightning_wse.models._parts import recomputed

# Up to this length a whole mask is small, and one call is faster.
LONGEST_WHOLE = 2048
_BLOCK = 512

Attend = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(eq=False)
class BlockMask:
    """Stands for a causal mask, of which only the blocks that show something are ever made."""

    positions: Tensor
    window: int | None = None
    sinks: int = 0
    span: Tensor | None = None
    bias: Callable[[Tensor, Tensor], Tensor] | None = None

    @functools.cached_property
    def _visible(self) -> list[list[int]]:
        """For each block of queries, the blocks in which it may see a key."""
        starts = range(0, len(self.positions), _BLOCK)
        # The last query that any key of each block is shown to.
        reach = [len(self.positions)] * len(starts)
        if self.span is not None:
            reach = torch.stack([part.max() for part in (self.positions + self.span).split(_BLOCK, 1)]).tolist()
        if self.window is not None:
            pairs = zip(starts, reach, strict=True)
            reach = [
                last if start < self.sinks else min(last, start + _BLOCK + self.window - 2) for start, last in pairs
            ]
        return [[key for key in range(at + 1) if key == at or reach[key] >= start] for at, start in enumerate(starts)]

    def apply(self, attend: Attend, q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None = None) -> Tensor:
        """Tensors are ``[batch, heads, sequence, head_size]``. Backward makes each block's mask again.

        ``padding`` is ``[batch, 1, 1, sequence]``, and is added to the scores.
        """
        positions = self.positions.split(_BLOCK)

        def block(index: int, query: Tensor, *parts: Tensor) -> Tensor:
            seen = self._visible[index]
            mine, theirs = positions[index], torch.cat([positions[each] for each in seen])
            mask = mask_between(
                mine,
                theirs,
                window=self.window,
                sinks=self.sinks,
                span=None if self.span is None else self.span[:, theirs],
                bias=None if self.bias is None else self.bias(mine, theirs),
                dtype=query.dtype,
            )
            if padding is not None:
                mask = mask + padding[..., theirs]
            return attend(query, torch.cat(parts[: len(seen)], 2), torch.cat(parts[len(seen) :], 2), mask)

        # Split, not sliced: the gradient of each slice would have the size of the whole.
        queries, keys, values = (each.split(_BLOCK, 2) for each in (q, k, v))
        results = [
            recomputed(functools.partial(block, index), query, *(each[at] for each in (keys, values) for at in seen))
            for index, (query, seen) in enumerate(zip(queries, self._visible, strict=True))
        ]
        # In the layout that the output projection reads.
        return torch.cat([each.transpose(1, 2) for each in results], 1).transpose(1, 2)
