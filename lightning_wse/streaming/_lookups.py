"""Row lookups in a table that is larger than the budget, and their gradient.

A few thousand scattered rows would map the whole table in a millisecond, too fast for the pager to sweep behind.
Each handler returns None to leave the operation to its usual kernel.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_wse.streaming._outputs import is_oversize
from lightning_wse.streaming._pager import Pager
from lightning_wse.streaming._sizes import MIB
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import Layout

aten = torch.ops.aten


def _windows(table: Tensor, rows: Tensor, pager: Pager) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each stretch of the table that ``rows`` touch: a view of it, where in ``rows``, and the rows within the view."""
    height = max(1, max(pager.capacity_bytes // 2, MIB) // table[0].nbytes)
    # Stable, so that repeated rows are summed in the order that torch sums them.
    numbers, positions = torch.sort(rows // height, stable=True)
    numbers, counts = numbers.unique_consecutive(return_counts=True)
    for number, where in zip(numbers.tolist(), positions.split(counts.tolist()), strict=True):
        yield table[number * height : (number + 1) * height], where, rows[where] - number * height


def _gather(store: Store, pager: Pager, table: Tensor, indices: Tensor | None) -> Tensor | None:
    if not (store.on_disk and store.holds(table) and is_oversize(table.nbytes, pager) and table.is_contiguous()):
        return None
    if indices is None or indices.dtype not in (torch.int32, torch.int64) or not indices.is_cpu:
        return None
    rows = indices.reshape(-1)
    if not len(rows) or rows.min() < 0 or rows.max() >= len(table):
        return None
    result = table.new_empty((*indices.shape, *table.shape[1:]))
    flat = result.view(len(rows), *table.shape[1:])
    for window, where, local in _windows(table, rows, pager):
        # Sweeping reads only the rows that are asked for, not the whole window.
        with pager.sweeping([window]):
            flat[where] = window.index_select(0, local)
    return result


def _embedding(store: Store, pager: Pager, table: Tensor, indices: Tensor, *_: Any) -> Tensor | None:
    return _gather(store, pager, table, indices) if table.dim() == 2 else None


def _index_select(store: Store, pager: Pager, table: Tensor, dim: int, indices: Tensor) -> Tensor | None:
    return _gather(store, pager, table, indices) if dim == 0 and indices.dim() == 1 else None


def _index(store: Store, pager: Pager, table: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    simple = len(indices) == 1 and indices[0] is not None and indices[0].is_contiguous()
    return _gather(store, pager, table, indices[0]) if simple else None


def _embedding_gradient(
    store: Store, pager: Pager, gradient: Tensor, indices: Tensor, height: int, padding: int, by_frequency: bool
) -> Tensor | None:
    layout = Layout(gradient.dtype, (height, gradient.shape[-1]), (gradient.shape[-1], 1))
    if by_frequency or not (store.on_disk and gradient.is_cpu and is_oversize(layout.nbytes, pager)):
        return None
    table = store.empty(layout)
    for part in table.view(-1).split(max(pager.capacity_bytes // 2, MIB) // table.itemsize):
        with pager.holding([], [part]):
            part.zero_()
    rows = indices.reshape(-1).long()
    gradient = gradient.reshape(len(rows), table.shape[1])
    for window, where, local in _windows(table, rows, pager):
        kept = rows[where] != padding
        with pager.sweeping([], [window]):
            window.index_add_(0, local[kept], gradient[where[kept]])
    return table


HANDLERS: dict[Any, Callable[..., Tensor | None]] = {
    aten.embedding.default: _embedding,
    aten.index_select.default: _index_select,
    aten.index.Tensor: _index,
    aten.embedding_dense_backward.default: _embedding_gradient,
}
