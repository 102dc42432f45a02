"""Where a sparse weight's live entries are."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_wse.streaming._pager import Pager
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import Layout, flatten

# Above this density the indices would cost more than the zeros.
MOST_DENSITY = 0.75

# By weight, for as long as it trains.
patterns = WeakIdKeyDictionary()


class Rows(NamedTuple):
    """A matrix's pattern in CSR form."""

    starts: Tensor
    columns: Tensor


def mask_bytes(weight: Tensor, density: float | None) -> int:
    """Indices for a weight that is kept compact at that density, or else a byte for each entry."""
    return weight.numel() if density is None else round(density * weight.numel()) * _index_type(weight).itemsize


def _index_type(weight: Tensor) -> torch.dtype:
    return torch.int32 if weight.numel() < 2**31 else torch.int64


def places_in(weight: Tensor, mask: Tensor) -> Tensor:
    """In the order of the weight's memory."""
    laid_out = torch.empty_strided(weight.shape, weight.stride(), dtype=torch.bool, device=mask.device).copy_(mask)
    return flatten(laid_out).nonzero().flatten().to(_index_type(weight))


def rows_of(places: Tensor, shape: tuple[int, ...]) -> Rows:
    rows, width = shape
    firsts = torch.arange(0, (rows + 1) * width, width, dtype=places.dtype, device=places.device)
    starts = torch.searchsorted(places, firsts, out_int32=places.dtype is torch.int32)
    return Rows(starts, (places % width).to(torch.int16 if width <= 2**15 else places.dtype))


def gather(flat: Tensor, places: Tensor, out: Tensor | None = None) -> Tensor:
    """With ``out``, the disk tier does not take it for a lookup of a few rows."""
    return torch.index_select(flat, 0, places, out=flat.new_empty(len(places)) if out is None else out)


class Pattern:
    """It never changes. Whatever it makes is in MemoryX."""

    def __init__(self, weight: Tensor, mask: Tensor, store: Store, pager: Pager) -> None:
        self.layout = Layout.like(weight)
        self._store, self._pager = store, pager
        self.places = self.keep(places_in(weight, mask))

    def __len__(self) -> int:
        return len(self.places)

    def keep(self, values: Tensor) -> Tensor:
        return values if self._store.holds(values) else self.copy(values)

    def copy(self, values: Tensor) -> Tensor:
        home = self._store.empty(Layout.like(values))
        self._pager.copy(home, values)
        return home

    def gather(self, dense: Tensor) -> Tensor:
        if dense.stride() != self.layout.stride:
            dense = dense.new_empty_strided(self.layout.shape, self.layout.stride).copy_(dense)
        home = self._store.empty(Layout(dense.dtype, (len(self),), (1,)))
        with self._pager.holding(
            [each for each in (dense, self.places) if self._store.holds(each)], [home], learn=False
        ):
            return gather(flatten(dense), self.places, home)

    def scatter(self, dense: Tensor, values: Tensor) -> Tensor:
        flatten(dense).scatter_(0, self.places, values)
        return dense

    def expand(self, values: Tensor, *, kept: bool) -> Tensor:
        """``kept`` is for a result that lasts, and so belongs in MemoryX."""
        layout = self.layout._replace(dtype=values.dtype)
        dense = self._store.empty(layout) if kept else values.new_empty_strided(layout.shape, layout.stride)
        return self.scatter(dense.zero_(), values)

    def mask(self, *, kept: bool) -> Tensor:
        return self.expand(torch.ones(len(self), dtype=torch.bool, device="cpu"), kept=kept)

    def is_compact(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.shape == self.places.shape

    def compact_state(self, state: dict[str, object]) -> None:
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == self.layout.shape:
                state[name] = self.gather(value)
