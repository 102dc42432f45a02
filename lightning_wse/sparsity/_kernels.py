"""The three products of a linear layer, from its live values alone."""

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

    products: bool = False
    gradient: bool = False


class Matrix(NamedTuple):
    rows: Rows
    values: Tensor
    shape: tuple[int, int]

    def _row_of_each(self) -> Tensor:
        return torch.repeat_interleave(self.rows.starts.diff(), output_size=len(self.values))

    def _places(self) -> Tensor:
        return self._row_of_each().long().mul_(self.shape[1]).add_(self.rows.columns)

    def _transposed(self) -> "Matrix":
        starts, columns = self.rows
        order = _stable_order(columns, self.shape[1])
        ends = columns.bincount(minlength=self.shape[1]).cumsum(0).to(starts.dtype)
        rows = Rows(F.pad(ends, (1, 0)), self._row_of_each().take(order))
        return Matrix(rows, self.values.take(order), self.shape[::-1])

    def apply(self, x: Tensor, *, transposed: bool, sparse: bool) -> Tensor:
        """``x @ W.T``, or with ``transposed``, ``x @ W``."""
        if not sparse:
            dense = self.values.new_zeros(self.shape[0] * self.shape[1]).index_copy_(0, self._places(), self.values)
            return x @ (dense.view(self.shape) if transposed else dense.view(self.shape).T).to(x.dtype)
        (starts, columns), values, (outputs, _) = self._transposed() if transposed else self
        columns, result = columns.to(starts.dtype), x.new_empty(len(x), outputs)
        size = _tile(x)
        for part, out in zip(x.split(size), result.split(size), strict=True):
            # This is a CSR product, and on a CPU torch's fastest.
            options = {"mode": "sum", "per_sample_weights": values, "include_last_offset": True}
            out.T.copy_(F.embedding_bag(columns, _turned(part), starts, **options))  # type: ignore[arg-type]
        return result

    def gradient(self, left: Tensor, right: Tensor, *, sparse: bool) -> Tensor:
        """The live values of ``left.T @ right``."""
        if not sparse:
            return (left.T @ right).flatten().take(self._places()).to(self.values.dtype)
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
    """With a third axis, torch transposes on every core."""
    return matrix.T[None].contiguous()[0]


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

        def wins(sparse: Callable[[], object], plain: Callable[[], object]) -> bool:
            pairs = [[_seconds(each, device) for each in (sparse, plain)] for _ in range(4)]
            return statistics.median(ours / theirs for ours, theirs in pairs[1:]) < _MARGIN

        return Choice(
            wins(
                lambda: [matrix.apply(each, transposed=each is y, sparse=True) for each in (x, y)],
                lambda: (x @ dense.T, y @ dense),
            ),
            wins(*(functools.partial(matrix.gradient, y, x, sparse=each) for each in (True, False))),
        )


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start
