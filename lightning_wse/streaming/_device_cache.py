"""The copies of MemoryX tensors that are on the device."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_wse.streaming import _torch
from lightning_wse.streaming._link import Link
from lightning_wse.streaming._meter import Meter
from lightning_wse.streaming._order import Order
from lightning_wse.streaming._pager import Pager
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import Layout, as_bytes, flatten, is_plain, span_of


class Origin(NamedTuple):
    """What a device copy was made from."""

    source: Tensor
    alias: Tensor  # Keeps the bytes that were sent, even if ``source.data`` is replaced.

    def current(self) -> Tensor:
        return self.source if span_of(self.source) == span_of(self.alias) else self.alias


class _Copy(NamedTuple):
    origin: Origin
    version: int
    storage: torch.UntypedStorage
    arrival: Future[None]


class DeviceCache:
    """Keeps the most recently used copies within a budget, and sends the next weights ahead of their use."""

    def __init__(self, store: Store, pager: Pager, link: Link, budget: int, meter: Meter) -> None:
        self.budget = budget
        self.before_edit: Callable[[list[Tensor]], None] = lambda tensors: None
        self._store = store
        self._pager = pager
        self._link = link
        self._copies: OrderedDict[int, _Copy] = OrderedDict()  # By the id of the source, which each one holds.
        self._unused: set[int] = set()  # Sent ahead, and still awaited.
        self._origins: weakref.WeakKeyDictionary[torch.UntypedStorage, Origin] = weakref.WeakKeyDictionary()
        self._weights: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._order: Order[int] = Order(budget // 2)
        # A copy counts until its memory is really freed, which a view in the user's hands can delay.
        self._live = Meter(meter)
        self._lock = threading.RLock()

    def fetch(self, source: Tensor, keep: bool = False) -> torch.UntypedStorage:
        """The span of ``source`` on the device. Only parameters are kept for reuse, unless ``keep`` is set."""
        with self._lock, _torch.unobserved():
            is_weight = isinstance(source, torch.nn.Parameter)
            copy = self._find(source)
            if copy is None:
                self._make_room(Layout.of(source).nbytes, spare=set())
                copy = self._send(source)
            if is_weight or keep:
                self._copies[id(source)] = copy
                self._copies.move_to_end(id(source))
                self._unused.discard(id(source))
            if is_weight:
                self._send_next_weights(source)
            self._link.wait(copy.arrival)
            return copy.storage

    def copy_of(self, source: Tensor) -> Tensor:
        return Layout.of(source)._replace(offset=0).view(self.fetch(source))

    def _send_next_weights(self, weight: Tensor) -> None:
        self._weights[id(weight)] = weight
        self._order.observe(id(weight), weight.nbytes)
        expected = self._order.expected
        self._unused -= {key for key in self._unused if key in self._weights and key not in expected}
        for key in expected:
            upcoming = self._weights.get(key)
            if upcoming is not None and self._store.holds(upcoming) and not self.prefetch(upcoming, id(weight)):
                break

    def prefetch(self, source: Tensor, in_use: int | None = None) -> bool:
        """Start sending ``source`` if there is room for it."""
        with self._lock, _torch.unobserved():
            if self._find(source) is None:
                if not self._make_room(Layout.of(source).nbytes, spare={*self._unused, in_use}):
                    return False
                self._copies[id(source)] = self._send(source)
            self._unused.add(id(source))
            return True

    def _find(self, source: Tensor) -> _Copy | None:
        copy = self._copies.get(id(source))
        if copy and (copy.version != _torch.version(source) or copy.origin.current() is not source):
            self._drop(id(source))
            return None
        return copy

    def _send(self, source: Tensor) -> _Copy:
        # Made outside inference mode, so that views of it count their in-place edits.
        with torch.inference_mode(False), torch.no_grad():
            host = flatten(source)
            device = torch.empty(len(host), dtype=host.dtype, device=self._link.device)
            origin = Origin(source, source.detach())
        storage = device.untyped_storage()
        self._origins[storage] = origin
        self._live.count(resident=device.nbytes)
        weakref.finalize(storage, self._live.count, resident=-device.nbytes).atexit = False
        self._pager.read_ahead([host])
        return _Copy(origin, _torch.version(source), storage, self._link.upload(host, device))

    def _make_room(self, nbytes: int, spare: set[int | None]) -> bool:
        for key in sorted(self._copies, key=self._unused.__contains__):
            if self._live.resident + nbytes <= self.budget:
                break
            if key not in spare:
                self._drop(key)
        return self._live.resident + nbytes <= self.budget

    def _drop(self, key: int) -> None:
        self._unused.discard(key)
        self._link.wait(self._copies.pop(key).arrival)

    def origin(self, tensor: Tensor) -> Origin | None:
        """Where ``tensor`` came from, if it is a device copy or a view of one."""
        return self._origins.get(tensor.untyped_storage()) if is_plain(tensor) else None

    def write_back(self, edited: Tensor, counts: bool) -> None:
        """Carry an in-place edit of a device copy over to MemoryX. Autograd hears of it if it ``counts``."""
        storage = edited.untyped_storage()
        origin = self._origins[storage]
        self.before_edit([origin.alias])
        start, end = span_of(origin.alias)
        with self._lock, _torch.unobserved():
            for key in list(self._copies):
                other_start, other_end = span_of(self._copies[key].origin.alias)
                if other_start < end and start < other_end:
                    self._drop(key)
            # Only the edited part, since the rest of this copy may be older than MemoryX.
            first, last = (address - storage.data_ptr() for address in span_of(edited))
            home = as_bytes(origin.alias.untyped_storage())[start - origin.alias.untyped_storage().data_ptr() :]
            self._link.wait(self._link.download(as_bytes(storage)[first:last], home[first:last]))
            if counts and not origin.source.is_inference():
                torch.autograd.graph.increment_version(origin.source)

    def clear(self) -> None:
        """Forget every copy, because code that the engine does not see may now edit the weights."""
        with self._lock:
            for key in list(self._copies):
                self._drop(key)
