"""What autograd saves for backward: weights become handles, and activations past the budget go to MemoryX."""

import contextlib
import threading
import warnings
import weakref
from collections import OrderedDict
from concurrent.futures import Future

import torch
from torch import Tensor

from lightning_wse.streaming import _torch
from lightning_wse.streaming._device_cache import DeviceCache, Origin
from lightning_wse.streaming._link import Link
from lightning_wse.streaming._meter import Meter
from lightning_wse.streaming._pager import READ_AHEAD, Pager
from lightning_wse.streaming._sizes import KIB, MIB, format_size
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import Layout, as_bytes, is_plain

# Moving anything smaller costs more memory in bookkeeping than it frees.
_SMALLEST = 1 * KIB
# More than the temporaries of one layer.
_MANY_HELD, _MUCH_HELD = 32, 64 * MIB


class _Saved:
    """One saved tensor. It is in ``tensor``, or else ``layout`` finds it in ``origin`` or in ``stash``."""

    __slots__ = ("__weakref__", "is_whole", "layout", "origin", "stash", "tensor", "version")
    layout: Layout
    is_whole: bool

    def __init__(self, tensor: Tensor | None, version: int) -> None:
        self.tensor = tensor
        self.version = version
        self.origin: Origin | None = None
        self.stash: _Stash | None = None


class _Stash:
    """One storage, which several saved tensors may view."""

    def __init__(self, storage: torch.UntypedStorage, is_computed: bool) -> None:
        self.is_computed = is_computed  # Not a buffer or a batch, which the user is expected to hold.
        self.storage: torch.UntypedStorage | None = storage
        self.nbytes = storage.nbytes()
        self.views: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self.home: Tensor | None = None
        self.landing: Future[None] | None = None
        self.previous: weakref.ref[_Stash] | None = None  # Moved out just before, so needed just after.
        self.uncount: weakref.finalize | None = None

    @property
    def is_ours_alone(self) -> bool:
        return self.storage is not None and _torch.holders(self.storage) <= len(self.views)


class Activations:
    """A storage moves only once nothing but autograd holds it.

    Until then moving would free nothing, and could miss a later edit of the tensor.
    """

    def __init__(
        self, store: Store, pager: Pager, meter: Meter, budget: int, link: Link | None, cache: DeviceCache | None
    ) -> None:
        self._store = store
        self._pager = pager
        self._budget = budget
        self._link = link
        self._cache = cache
        self._device = torch.device("cpu") if link is None else link.device
        self._by_storage: weakref.WeakValueDictionary[int, _Stash] = weakref.WeakValueDictionary()
        self._shared: list[weakref.ref[_Stash]] = []
        self._resident: OrderedDict[int, weakref.ref[_Stash]] = OrderedDict()  # Oldest first: backward needs it last.
        self._resident_bytes = Meter(meter)
        self._last_moved: weakref.ref[_Stash] | None = None
        self._warned = False
        self._lock = threading.RLock()

    def saving(self) -> contextlib.AbstractContextManager[None]:
        return _torch.saved_tensor_hooks(self._pack, self._unpack)

    def _pack(self, tensor: Tensor) -> _Saved:
        with _torch.without_function_modes():
            if not is_plain(tensor):
                return _Saved(tensor.detach(), _torch.version(tensor))
        with self._lock, _torch.unobserved():
            if self._cache is not None and (origin := self._cache.origin(tensor)):
                saved = _Saved(None, _torch.version(origin.source))
                saved.origin, saved.layout = origin, Layout.of(tensor)
                saved.is_whole = saved.layout == Layout.of(origin.alias)._replace(offset=0)
                return saved
            if isinstance(tensor, torch.nn.Parameter):
                return _Saved(tensor, _torch.version(tensor))  # Itself, so that backward follows ``.data = ...``.
            saved = _Saved(tensor.detach(), _torch.version(tensor))
            storage = tensor.untyped_storage()
            if tensor.device == self._device and storage.nbytes() >= _SMALLEST and not self._store.holds(tensor):
                self._track(saved, storage, is_computed=not tensor.is_leaf)
            return saved

    def _track(self, saved: _Saved, storage: torch.UntypedStorage, is_computed: bool) -> None:
        stash = self._by_storage.get(id(storage))
        if stash is None:
            self._review()
            stash = self._by_storage[id(storage)] = _Stash(storage, is_computed)
            self._shared.append(weakref.ref(stash))
        stash.views.add(saved)
        saved.stash = stash

    def _review(self) -> None:
        shared, self._shared = self._shared, []
        held = []
        for reference in shared:
            stash = reference()
            if stash is not None and stash.is_ours_alone:
                self._admit(stash)
            elif stash is not None:
                self._shared.append(reference)
                held += [stash.nbytes] * stash.is_computed
        if len(held) > _MANY_HELD and sum(held) > max(self._budget, _MUCH_HELD) and not self._warned:
            self._warned = True
            warnings.warn(
                f"At least {format_size(sum(held))} of activations cannot move to MemoryX, because the model still "
                "holds them. In a transformers model, set use_cache=False for training.",
                stacklevel=2,
            )

    def _admit(self, stash: _Stash) -> None:
        if stash.nbytes > self._budget:
            self._move_out(stash)
            return
        while self._resident and self._resident_bytes.resident + stash.nbytes > self._budget:
            if (oldest := self._resident.popitem(last=False)[1]()) is not None:
                self._move_out(oldest)
        self._resident[id(stash)] = weakref.ref(stash)
        self._resident_bytes.count(resident=stash.nbytes)
        stash.uncount = weakref.finalize(stash, self._uncount, id(stash), stash.nbytes)

    def _uncount(self, key: int, nbytes: int) -> None:
        self._resident.pop(key, None)
        self._resident_bytes.count(resident=-nbytes)

    def _move_out(self, stash: _Stash) -> None:
        if stash.uncount is not None:
            stash.uncount()
        assert stash.storage is not None
        views = [(saved, saved.tensor) for saved in stash.views if saved.tensor is not None]
        # An edited tensor stays, so that backward can still refuse it.
        if not stash.is_ours_alone or any(_torch.version(tensor) != saved.version for saved, tensor in views):
            return
        source = as_bytes(stash.storage)
        stash.home = as_bytes(self._store.allocate(len(source)))
        if self._link is None:
            self._pager.copy(stash.home, source)
        else:
            stash.landing = self._link.download(source, stash.home)
        for saved, tensor in views:
            saved.layout, saved.tensor = Layout.of(tensor), None
        del self._by_storage[id(stash.storage)]
        stash.storage = None
        if self._device.type == "cpu":
            self._pager.heap.check()
        stash.previous, self._last_moved = self._last_moved, weakref.ref(stash)

    def _unpack(self, saved: _Saved) -> Tensor:
        with self._lock, _torch.without_function_modes():
            if saved.tensor is not None:
                _check_version(saved.tensor, saved.version)
                if saved.stash is not None:
                    self._read_ahead(self._last_moved)
                return saved.tensor
            if saved.origin is not None:
                assert self._cache is not None
                _check_version(saved.origin.source, saved.version)
                source = saved.origin.source
                if saved.is_whole and isinstance(source, torch.nn.Parameter):
                    return self._cache.copy_of(source)
                return saved.layout.view(self._cache.fetch(saved.origin.current()))
            assert saved.stash is not None
            storage = self._bring_back(saved.stash)
            self._read_ahead(saved.stash.previous)
            return saved.layout.view(storage)

    def _bring_back(self, stash: _Stash) -> torch.UntypedStorage:
        assert stash.home is not None
        if self._cache is None or self._link is None or stash.landing is None:
            return stash.home.untyped_storage()
        self._link.wait(stash.landing)
        return self._cache.fetch(stash.home, keep=True)

    def _read_ahead(self, reference: "weakref.ref[_Stash] | None") -> None:
        room = READ_AHEAD // 4 if self._cache is None else self._cache.budget // 4
        for _ in range(8):
            stash = None if reference is None else reference()
            if stash is None or stash.home is None or room <= 0:
                return
            if self._cache is None:
                self._pager.read_ahead([stash.home])
            elif stash.landing is not None and stash.landing.done() and stash.nbytes <= room:
                self._cache.prefetch(stash.home)
            room -= stash.nbytes
            reference = stash.previous


def _check_version(tensor: Tensor, expected: int) -> None:
    """Autograd leaves this check to whoever installs saved-tensor hooks."""
    if _torch.version(tensor) != expected:
        shape = "" if tensor.is_nested else f" of shape {list(tensor.shape)}"
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a {tensor.dtype} tensor{shape} is at version {_torch.version(tensor)}; expected version {expected} "
            "instead. torch.autograd.set_detect_anomaly(True) shows the operation that needed it."
        )
