"""The three products of a linear layer, from its live values alone."""

import dataclasses
import functools
import statistics
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_wse.streaming import _torch
from lightning_wse.streaming._pattern import Rows, places_in, rows_of

# Sparse kernels never win on a denser or a smaller matrix, so those are not measured.
_MOST_DENSITY, _LEAST_ENTRIES = 0.3, 2**18
_MOST_MEASURED_TOKENS = 1024
# A near tie goes to the dense kernel, so that the choice seldom depends on noise.
_MARGIN = 0.9


class Choice(NamedTuple):
    """Whether these use sparse kernels."""

    product: bool = False
    gradient: bool = False
    transposed_product: bool = False

    def of_product(self, transposed: bool) -> bool:
        return self.transposed_product if transposed else self.product


@dataclasses.dataclass
class Matrix:
    rows: Rows
    values: Tensor
    shape: tuple[int, int]

    def _row_of_each(self) -> Tensor:
        return torch.repeat_interleave(self.rows.starts.diff(), output_size=len(self.values))

    def _places(self) -> Tensor:
        return self._row_of_each().long().mul_(self.shape[1]).add_(self.rows.columns)

    @functools.cached_property
    def _order(self) -> Tensor:
        """Of the entries, by column."""
        return _stable_order(self.rows.columns, self.shape[1])

    @functools.cached_property
    def _transposed(self) -> "Matrix":
        starts, columns = self.rows
        ends = columns.bincount(minlength=self.shape[1]).cumsum(0).to(starts.dtype)
        rows = Rows(F.pad(ends, (1, 0)), self._row_of_each().index_select(0, self._order))
        return Matrix(rows, self.values.index_select(0, self._order), self.shape[::-1])

    def dense(self) -> Tensor:
        return (
            self.values.new_zeros(self.shape[0] * self.shape[1])
            .scatter_(0, self._places(), self.values)
            .view(self.shape)
        )

    def live_in(self, dense: Tensor) -> Tensor:
        return dense.flatten().index_select(0, self._places()).to(self.values.dtype)

    def apply(self, x: Tensor, *, transposed: bool) -> Tensor:
        """``x @ W.T``, or with ``transposed``, ``x @ W``."""
        if transposed:
            return self._transposed.apply(x, transposed=False)
        starts, columns = self.rows
        columns, result = columns.to(starts.dtype), x.new_empty(len(x), self.shape[0])
        size = _tile(x)
        for part, out in zip(x.split(size), result.split(size), strict=True):
            # This is a CSR product, and on a CPU torch's fastest.
            options = {"mode": "sum", "per_sample_weights": self.values, "include_last_offset": True}
            out.copy_(_turned(F.embedding_bag(columns, _turned(part), starts, **options)))  # type: ignore[arg-type]
        return result

    def gradient(self, left: Tensor, right: Tensor) -> Tensor:
        """The live values of ``left.T @ right``."""
        if self.shape[1] > self.shape[0]:  # The side that is looked up at random has to be the one that fits the cache.
            values = self._transposed.gradient(right, left)
            return torch.empty_like(values).scatter_(0, self._order, values)
        starts, columns = self.rows
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That CSR tensors are in beta.
            total = torch.sparse_csr_tensor(starts, columns.to(starts.dtype), torch.zeros_like(self.values), self.shape)
            size = _tile(left)
            for one, other in zip(left.split(size), right.split(size), strict=True):
                torch.sparse.sampled_addmm(total, _turned(one), _turned(other).T, out=total)
        return total.values()


def _tile(x: Tensor) -> int:
    """Tokens at a time, so that on a CPU the rows that are looked up stay in the cache."""
    return 64 if x.is_cpu else max(len(x), 1)


def _turned(matrix: Tensor) -> Tensor:
    """A contiguous transpose. On a CPU, shuffling one pixel's channels is the only such copy that torch vectorises."""
    if not matrix.is_cpu:
        return matrix.T.contiguous()
    pixel = matrix.contiguous().view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.channel_shuffle(pixel, len(matrix)).view(matrix.shape[::-1])


def _stable_order(keys: Tensor, bound: int) -> Tensor:
    """NumPy sorts plain integers in a tenth of the time of torch's argsort, so each key takes its place along."""
    if not keys.is_cpu:
        return keys.argsort(stable=True)
    bits = len(keys).bit_length()
    dtype = torch.int32 if bound << bits <= 2**31 else torch.int64
    packed = torch.arange(len(keys), dtype=dtype, device="cpu").add_(keys.to(dtype), alpha=1 << bits)
    packed.numpy().sort()
    return packed.bitwise_and_((1 << bits) - 1).long()


def choose(shape: tuple[int, int], density: float, tokens: int, device: torch.device) -> Choice:
    if density > _MOST_DENSITY or shape[0] * shape[1] < _LEAST_ENTRIES:
        return Choice()
    return _measured(shape, max(round(density, 2), 0.01), min(tokens, _MOST_MEASURED_TOKENS), device)


@functools.cache
def _measured(shape: tuple[int, int], density: float, count: int, device: torch.device) -> Choice:
    """On a band of the rows."""
    rows, width = min(shape[0], max(2**22 // shape[1], 64)), shape[1]
    with _torch.without_modes(), torch.no_grad():
        dense = torch.rand(rows, width, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
        places = places_in(dense, dense < density)
        matrix = Matrix(rows_of(places, dense.shape), dense.flatten()[places], (rows, width))
        x, y = dense.new_ones(count, width), dense.new_ones(count, rows)

        def wins(sparse: Callable[[Matrix], object], plain: Callable[[], object]) -> bool:
            # A copy has not transposed itself yet.
            pair = (lambda: sparse(dataclasses.replace(matrix)), plain)
            pairs = [[_seconds(each, device) for each in pair] for _ in range(4)]
            return statistics.median(ours / theirs for ours, theirs in pairs[1:]) < _MARGIN

        transposes = wins(lambda own: own.apply(y, transposed=True), lambda: y @ dense)
        return Choice(
            wins(lambda own: own.apply(x, transposed=False), lambda: x @ dense.T),
            wins(lambda own: (matrix if transposes else own).gradient(y, x), lambda: (y.T @ x).take(places.long())),
            transposes,
        )


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start
