"""MemoryX: the memory that holds weights, gradients, optimizer state and spilled activations."""

import bisect
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from lightning_wse.streaming import _libc, _machine, _torch
from lightning_wse.streaming._errors import MemoryXError
from lightning_wse.streaming._segment import FileName, Segment
from lightning_wse.streaming._sizes import GIB, MIB, format_size
from lightning_wse.streaming._tensors import Layout, address_of, as_bytes, is_plain, span_of

# Segments outlive their store for as long as a model uses them, and the next store takes them over.
_every_segment: "weakref.WeakSet[Segment]" = weakref.WeakSet()

Copy = Callable[[Tensor, Tensor], object]


class Store:
    """Starts in host memory, and stays on disk once a run has used it there."""

    def __init__(self, folder: Path, huge_pages: bool = True) -> None:
        self.folder = folder
        self.on_disk = False
        self.stays_on_disk = False
        # The store moves to disk rather than grow past this in host memory.
        self.host_limit: int | None = None
        self._huge_pages = huge_pages
        self._segments: tuple[Segment, ...] = ()  # Sorted, and replaced whole so that readers need no lock.
        self._disowned: weakref.WeakSet[Segment] = weakref.WeakSet()
        self._lock = threading.RLock()

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self._segments)

    @property
    def used(self) -> int:
        return sum(segment.size - segment.free_bytes for segment in self._segments)

    @property
    def disowned(self) -> int:
        return sum(segment.size - segment.free_bytes for segment in self._disowned)

    @property
    def published(self) -> list[Segment]:
        return [segment for segment in self._segments if segment.is_published]

    @property
    def high_water(self) -> int:
        return sum(segment.high_water for segment in self._segments)

    def segment_at(self, address: int) -> Segment | None:
        segments = self._segments
        index = bisect.bisect(segments, address, key=_start) - 1
        return segments[index] if index >= 0 and address < segments[index].end else None

    def holds(self, tensor: Tensor) -> bool:
        """Judged by address every time, because a tensor can leave without notice."""
        return (
            type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
            and self.segment_at(address_of(tensor)) is not None
            and not tensor.is_nested
        )

    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        with self._lock, _torch.unobserved():
            for segment in self._segments:
                if (storage := segment.take(nbytes)) is not None:
                    return storage
            # Each segment keeps a file open, so there must not be thousands.
            wanted = max(8 * MIB, min(self.size // 4, GIB), self.size // 16)
            storage = self._grow(nbytes, wanted).take(nbytes)
            assert storage is not None
            return storage

    def empty(self, layout: Layout) -> Tensor:
        return layout.view(self.allocate(max(layout.nbytes, 1)))

    def reserve(self, total: int) -> None:
        """Grow to ``total`` bytes now, so that a lack of room shows before training."""
        with self._lock:
            if total > self.size:
                self._grow(total - self.size)

    def trim(self, total: int) -> None:
        """Shrink towards ``total`` bytes, as far as large free ranges allow."""
        with self._lock:
            for segment in self._segments:
                segment.discard_free_room(self.size - total)

    def borrow(self, file: FileName) -> Segment:
        """Map a segment of another rank, and page it like this store's own."""
        segment = Segment(file.size, file.folder, file)
        with self._lock:
            _every_segment.add(segment)
            self._add(segment)
        return segment

    def disown(self, segments: set[Segment]) -> None:
        """Their tensors stay usable, and count as outside any store from now on."""
        with self._lock:
            self._segments = tuple(segment for segment in self._segments if segment not in segments)
            self._disowned |= segments
            _every_segment.difference_update(segments)

    def _grow(self, nbytes: int, wanted: int = 0) -> Segment:
        if not self.on_disk and self.host_limit is not None and self.used + nbytes > self.host_limit:
            self.move_to_disk()
        room = self.room()
        if nbytes > room:
            raise self._full(nbytes, f"only {format_size(room)} is available")
        try:
            segment = Segment(max(nbytes, min(wanted, room // 2)), self.folder if self.on_disk else None)
        except OSError as error:
            raise self._full(nbytes, f"the system refused ({error.strerror})") from None
        _every_segment.add(segment)
        self._add(segment)
        return segment

    def _add(self, segment: Segment) -> None:
        segment.use_huge_pages(self._huge_pages or not self.on_disk)
        self._segments = tuple(sorted({*self._segments, segment}, key=_start))

    def room(self) -> int:
        """The bytes by which the store could still grow."""
        return _machine.available_disk(self.folder) if self.on_disk else _machine.available_memory()

    def _full(self, nbytes: int, reason: str) -> MemoryXError:
        return lack_of_room(
            f"MemoryX holds {format_size(self.size)} and needs {format_size(nbytes)} more, but {reason}",
            self.folder if self.on_disk else None,
        )

    def move_to_disk(self) -> None:
        with self._lock:
            if self.on_disk:
                return
            _machine.prepare_folder(self.folder)
            try:
                for segment in self._segments:
                    if segment.folder is None:
                        segment.move_to_disk(self.folder)
            except OSError as error:
                problem = f"MemoryX cannot move its {format_size(self.size)} to disk ({error.strerror})"
                raise lack_of_room(problem, self.folder) from None
            self.on_disk = True
            for segment in self._segments:
                self._add(segment)

    def move_to_host(self) -> None:
        with self._lock:
            if self.on_disk:
                self.on_disk = False
                for segment in self._segments:
                    segment.move_to_host()

    def take_over(self, tensors: Iterable[Tensor]) -> None:
        """Keep in place the tensors that an earlier store holds on this same tier."""
        addresses = [address_of(tensor) for tensor in tensors if is_plain(tensor)]
        with self._lock:
            for segment in list(_every_segment):
                same_tier = segment.folder == (self.folder if self.on_disk else None)
                if same_tier and any(segment.start <= address < segment.end for address in addresses):
                    self._add(segment)

    def is_mapped_elsewhere(self, tensor: Tensor) -> bool:
        """Whether ``tensor`` borrows memory that is no store's, such as a private mapping of a file."""
        borrows = tensor.is_cpu and is_plain(tensor) and not tensor.untyped_storage().resizable()
        return borrows and not any(each.start <= address_of(tensor) < each.end for each in _every_segment)

    def adopt(self, tensors: Iterable[Tensor], copy: Copy, loading: bool = False) -> None:
        """Move tensors in, each keeping its identity, strides, version and sharing of memory.

        While ``loading``, other views of borrowed memory are the loader's own, and are left behind.
        """
        strays: dict[torch.UntypedStorage, list[Tensor]] = {}
        # A tensor made in inference mode could not be trained later.
        with _torch.unobserved(), torch.inference_mode(False), torch.no_grad():
            for tensor in tensors:
                if not self.holds(tensor) and is_plain(tensor):
                    strays.setdefault(tensor.untyped_storage(), []).append(tensor)
            # One at a time, so that each old copy is freed before the next new one is made.
            while strays:
                old = next(iter(strays))
                self._move_in(old, strays.pop(old), copy, loading)

    def _move_in(self, old: torch.UntypedStorage, views: list[Tensor], copy: Copy, loading: bool) -> None:
        has_other_views = not loading and _torch.holders(old) > len({id(view) for view in views})
        new = self.allocate(old.nbytes())
        for target, source in zip(as_bytes(new).split(32 * MIB), as_bytes(old).split(32 * MIB), strict=True):
            copy(target, source)
            self.page_out(source)
        if old.device.type == "cpu" and (old.resizable() or has_other_views):
            _torch.swap_memory(old, new)
        else:
            for tensor in views:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = Layout.of(tensor).view(new)

    def page_out(self, source: Tensor) -> None:
        """Keep a mapped checkpoint from staying resident once read. Unlike a release, this never discards an edit."""
        if source.is_cpu and is_plain(source) and not source.untyped_storage().resizable() and not self.holds(source):
            start, end = span_of(source)
            start -= start % _libc.PAGE
            with contextlib.suppress(OSError):
                _libc.advise(start, end - start, _libc.Advice.PAGEOUT)

    def release(self, start: int = 0, end: int = 2**64) -> None:
        """Drop an address range from memory. Safe at any moment, since the files keep the data."""
        segments = self._segments
        first = max(bisect.bisect(segments, start, key=_start) - 1, 0)
        for segment in segments[first : bisect.bisect_left(segments, end, key=_start)]:
            segment.release(start, end)

    def shrink(self) -> None:
        """Give back the room that no tensor uses."""
        with self._lock:
            self._segments = tuple(segment for segment in self._segments if segment.free_bytes < segment.size)
            for segment in self._segments:
                segment.release_free_memory()


def lack_of_room(problem: str, folder: Path | None) -> MemoryXError:
    if folder is None:
        return MemoryXError(f"Not enough host memory: {problem}. Use memoryx='disk', or free some memory.")
    return MemoryXError(
        f"Not enough disk space in {str(folder)!r}: {problem}. Free some, or set memoryx_dir to a larger disk."
    )


def _start(segment: Segment) -> int:
    return segment.start
