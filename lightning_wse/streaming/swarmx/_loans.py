"""Lets the ranks of a node hold one copy of a tensor, for as long as nothing but its owner's optimizer writes it."""

import os
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_wse.streaming import _torch
from lightning_wse.streaming._pager import Pager
from lightning_wse.streaming._segment import FileName, Segment
from lightning_wse.streaming._sizes import MIB
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import Layout, as_bytes, flatten, is_plain

Storage = torch.UntypedStorage
PIECE = 8 * MIB


class Place(NamedTuple):
    """Where a tensor lies in its owner's MemoryX."""

    file: FileName
    offset: int
    nbytes: int
    layout: Layout


class _Loan(NamedTuple):
    address: int
    # On the owner: what keeps the memory from being reused, whatever the user does with the tensor.
    block: Storage | None


class Loans:
    """A loan is known by its storage, so every view of the tensor follows when it ends."""

    def __init__(self, store: Store, pager: Pager) -> None:
        self._store = store
        self._pager = pager
        self._loans: dict[Storage, _Loan] = {}
        self._vacated: list[Storage] = []  # Left by their owner, and perhaps still read by others.
        self._files: dict[FileName, Segment] = {}
        self._process = os.getpid()

    def _find(self, tensor: Tensor) -> _Loan | None:
        storage = tensor.untyped_storage() if is_plain(tensor) else None
        loan = None if storage is None else self._loans.get(storage)
        return loan if loan is not None and storage is not None and loan.address == storage.data_ptr() else None

    def covers(self, tensor: Tensor) -> bool:
        return self._find(tensor) is not None

    def can_cover(self, tensor: Tensor) -> bool:
        """Another view of private memory may belong to NumPy, which would write behind the guard's back."""
        return self.covers(tensor) or (is_plain(tensor) and _torch.holders(tensor.untyped_storage()) == 1)

    def offer(self, tensor: Tensor) -> Place:
        if (loan := self._find(tensor)) is not None and loan.block is None:
            self.end([tensor])
        self._store.adopt([tensor], self._pager.copy)
        storage = tensor.untyped_storage()
        segment = self._store.segment_at(storage.data_ptr())
        assert segment is not None
        return Place(segment.publish(), storage.data_ptr() - segment.start, storage.nbytes(), Layout.of(tensor))

    def lend(self, tensor: Tensor) -> None:
        """Follows ``offer``."""
        if not self.covers(tensor):
            storage = tensor.untyped_storage()
            segment = self._store.segment_at(storage.data_ptr())
            assert segment is not None
            block = segment.view(storage.data_ptr() - segment.start, storage.nbytes())
            _torch.exchange_memory(storage, block)
            self._record(storage, block)

    def _record(self, storage: Storage, block: Storage | None) -> None:
        self._forget(storage)
        self._loans[storage] = _Loan(storage.data_ptr(), block)

    def _forget(self, storage: Storage) -> None:
        loan = self._loans.pop(storage, None)
        if loan is not None and loan.block is not None:
            self._vacated.append(loan.block)

    def _segment(self, place: Place) -> Segment:
        if place.file not in self._files:
            self._files[place.file] = self._store.borrow(place.file)
        return self._files[place.file]

    def _is_at(self, tensor: Tensor | None, place: Place) -> bool:
        loan = None if tensor is None else self._find(tensor)
        return loan is not None and loan.address == self._segment(place).start + place.offset

    def matches(self, tensor: Tensor, place: Place) -> bool:
        """Whether the owner's tensor is the same as this one, bit for bit."""
        if Layout.of(tensor)._replace(offset=0) != place.layout._replace(offset=0):
            return False
        if self._is_at(tensor, place):
            return True
        theirs = place.layout.view(self._segment(place).view(place.offset, place.nbytes))
        return all(
            same_bytes(*pair, self._store, self._pager) for pair in zip(pieces(tensor), pieces(theirs), strict=True)
        )

    def borrow(self, tensor: Tensor | None, place: Place) -> Tensor:
        """``tensor``, or else a new one, on the owner's memory."""
        if tensor is not None and self._is_at(tensor, place):
            return tensor
        storage = self._segment(place).view(place.offset, place.nbytes)
        with torch.inference_mode(False):
            if tensor is None:
                tensor = place.layout.view(storage)
            elif self.covers(tensor) and (tensor.untyped_storage().nbytes(), Layout.of(tensor)) == place[2:]:
                _torch.exchange_memory(tensor.untyped_storage(), storage)
            else:
                tensor.data = place.layout.view(storage)
        self._record(tensor.untyped_storage(), None)
        return tensor

    def end(self, tensors: Iterable[Tensor]) -> None:
        """Give this rank its own copy of each. That needs no word with the others, so it is safe at any moment."""
        if os.getpid() == self._process:
            with _torch.unobserved():
                for tensor in tensors:
                    if self.covers(tensor):
                        self._end(tensor.untyped_storage())

    def _end(self, storage: Storage) -> None:
        if _torch.holders(storage) and storage.data_ptr() == self._loans[storage].address:
            with torch.inference_mode(False):
                private = self._store.allocate(storage.nbytes())
                for target, source in zip(pieces(as_bytes(private)), pieces(as_bytes(storage)), strict=True):
                    self._pager.copy(target, source)
            _torch.exchange_memory(storage, private)
        self._forget(storage)

    def has_others(self, tensors: Iterable[Tensor]) -> bool:
        return bool(self._vacated) or bool(self._others(tensors))

    def end_others(self, tensors: Iterable[Tensor]) -> None:
        for storage in self._others(tensors):
            self._end(storage)

    def _others(self, tensors: Iterable[Tensor]) -> set[Storage]:
        return self._loans.keys() - {tensor.untyped_storage() for tensor in tensors if self.covers(tensor)}

    def reclaim(self) -> None:
        """Call once no rank can be reading what this one has vacated."""
        self._vacated.clear()

    def close(self) -> None:
        """Nothing guards the tensors after a run, so the kernel takes over: it copies each page that is written."""
        segments = {*self._files.values(), *self._store.published}
        self._store.disown(segments)
        try:
            for segment in segments:
                segment.copy_on_write()
        except OSError:
            # Under a strict memory limit, the kernel counts every page that it might have to copy.
            with _torch.unobserved():
                self.end_others(())
        self._loans.clear()
        self._vacated.clear()
        self._files.clear()


def pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return flatten(tensor).view(torch.uint8).split(PIECE)


def same_bytes(first: Tensor, second: Tensor, store: Store, pager: Pager) -> bool:
    """Of two ``pieces``."""
    pair = first, second
    # Words compare several times as fast as bytes.
    unit = torch.uint8 if any(len(each) % 8 or each.storage_offset() % 8 for each in pair) else torch.int64
    with pager.holding([each for each in pair if store.holds(each)], learn=False):
        same = torch.equal(first.cpu().view(unit), second.cpu().view(unit))
    store.page_out(first)
    return same
