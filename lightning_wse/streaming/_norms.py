"""Sums the squares of weights and gradients while other work has them resident."""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lightning_wse.streaming import _pieces, _torch
from lightning_wse.streaming._pager import Pager
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import as_bytes, flatten, is_dense, is_plain, span_of

_CHUNK = 2**17  # Elements, whose float64 copy stays in the processor's cache.


def sum_of_squares(tensor: Tensor) -> float:
    """In float64, so that a float32 norm does not depend on the pieces in which the tensor was streamed."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if not (is_plain(tensor) and is_dense(tensor)):
        return float(torch.linalg.vector_norm(tensor)) ** 2
    total = 0.0
    for chunk in flatten(tensor).split(_CHUNK):
        wide = (torch.view_as_real(chunk).flatten() if chunk.is_complex() else chunk).double()
        total += torch.dot(wide, wide).item()
    return total


@dataclasses.dataclass(eq=False)
class _Sum:
    """Over the first ``end`` bytes of a storage. The engine's passes all go from a tensor's start to its end."""

    dtype: torch.dtype
    end: int = 0
    squares: float = 0.0

    def advance(self, storage: torch.UntypedStorage, end: int) -> None:
        end -= end % self.dtype.itemsize
        if end > self.end:
            self.squares += sum_of_squares(as_bytes(storage)[self.end : end].view(self.dtype))
            self.end = end


class Norms:
    """Lasts a step at most, and is told of every write to the store meanwhile.

    A sum is taken *ahead*, as a weight is read or a gradient written, and dropped if those bytes are written again.
    What is still missing when it is asked for can be taken *behind*, by the next pass, before that changes anything.
    """

    def __init__(self, store: Store, pager: Pager) -> None:
        self.notes_writes = False
        self._store = store
        self._pager = pager
        self._weights: set[torch.UntypedStorage] = set()
        self._exported: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._ahead: weakref.WeakKeyDictionary[torch.UntypedStorage, _Sum] = weakref.WeakKeyDictionary()
        self._behind: dict[torch.UntypedStorage, list[_Sum]] = {}
        self._lock = threading.RLock()

    def expect(self, weights: Iterable[Tensor]) -> None:
        """Start a step, and take the sums of these as they are read."""
        with self._lock, _torch.unobserved():
            self._ahead.clear()
            self._behind.clear()
            self._weights = {weight.untyped_storage() for weight in weights if self._store.holds(weight)}

    def squares(self, tensor: Tensor, may_wait: bool) -> Callable[[], float]:
        """Gives the sum for the values that ``tensor`` has now. The later it is called, the less it has to read."""
        with self._lock, _torch.unobserved():
            if not self._store.holds(tensor):
                return functools.partial(float, sum_of_squares(tensor))
            storage = tensor.untyped_storage()
            if not is_dense(tensor) or tensor.nbytes != storage.nbytes() or storage in self._exported:
                with self._pager.holding([tensor], learn=False):
                    return functools.partial(float, sum_of_squares(tensor))
            total = self._ahead.get(storage)
            if total is None or total.dtype != tensor.dtype:
                total = self._ahead[storage] = _Sum(tensor.dtype)
            if not may_wait:
                self._read(storage, total, storage.nbytes())
            elif total.end < storage.nbytes():
                self._behind.setdefault(storage, []).append(total)
            return functools.partial(self._read, storage, total, storage.nbytes())

    def _read(self, storage: torch.UntypedStorage, total: _Sum, end: int) -> float:
        """Bring in what no other work has."""
        with self._lock, _torch.unobserved():
            if total.end < end:
                pieces = as_bytes(storage)[total.end : end].split(_pieces.PIECE)
                sizes = [len(piece) for piece in pieces]
                for index in self._pager.reading_ahead(sizes, lambda at: [pieces[at]], 8 * sizes[0]):
                    with self._pager.holding([pieces[index]], learn=False):
                        total.advance(storage, _place(pieces[index])[2])
            return total.squares

    def before(self, read: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        """These are resident for an operation that has not run yet."""
        with self._lock, _torch.unobserved():
            for tensor in (*read, *written):
                storage, start, end = _place(tensor)
                for total in self._behind.get(storage, ()):
                    if start <= total.end:
                        total.advance(storage, end)
            for tensor in read:
                if tensor.untyped_storage() in self._weights:
                    self._note(tensor)
            self.forget(written)

    @contextlib.contextmanager
    def writing(self, written: Sequence[Tensor]) -> Iterator[None]:
        """Around an operation after which these are still resident."""
        yield
        if self.notes_writes:
            with self._lock, _torch.unobserved():
                for tensor in written:
                    self._note(tensor)

    def _note(self, tensor: Tensor) -> None:
        storage, start, end = _place(tensor)
        if tensor.is_floating_point() and storage not in self._exported:
            total = self._ahead.setdefault(storage, _Sum(tensor.dtype))
            if start <= total.end:
                total.advance(storage, end)

    def forget(self, written: Iterable[Tensor]) -> None:
        """These are about to change."""
        with self._lock, _torch.unobserved():
            for storage, start, end in map(_place, filter(self._store.holds, written)):
                for total in self._behind.get(storage, ()):
                    self._read(storage, total, min(end + -end % total.dtype.itemsize, storage.nbytes()))
                if storage in self._ahead and start < self._ahead[storage].end:
                    del self._ahead[storage]

    @contextlib.contextmanager
    def distrusting_exports(self) -> Iterator[None]:
        """NumPy writes out of sight."""

        def distrust(tensor: Tensor) -> None:
            with self._lock, _torch.unobserved():
                if self._store.holds(tensor):
                    self.forget([as_bytes(tensor.untyped_storage())])
                    self._exported.add(tensor.untyped_storage())

        with _torch.before_exports(distrust):
            yield


def _place(tensor: Tensor) -> tuple[torch.UntypedStorage, int, int]:
    storage = tensor.untyped_storage()
    start, end = span_of(tensor)
    return storage, start - storage.data_ptr(), end - storage.data_ptr()
