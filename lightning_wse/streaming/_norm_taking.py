"""Has the engine take norms on the way, for as long as somebody wants them."""

import contextlib
from collections.abc import Callable, Iterable

from torch import Tensor

from lightning_wse.streaming._link import Link
from lightning_wse.streaming._norms import Norms
from lightning_wse.streaming._pager import Pager
from lightning_wse.streaming._store import Store
from lightning_wse.streaming.swarmx._write_guard import WriteGuard


class NormTaking:
    def __init__(self, store: Store, pager: Pager, link: Link | None) -> None:
        self._store = store
        self._pager = pager
        self._link = link
        self._users: set[object] = set()
        self._watching = contextlib.ExitStack()

    def _open(self, user: object) -> Norms:
        self._users.add(user)
        if self._pager.norms is None:
            self._settle()
            self._pager.norms = norms = Norms(self._store, self._pager)
            self._watching.enter_context(norms.distrusting_exports())
            # The paging mode, which reports writes, is on only for the disk tier.
            if not self._store.on_disk:
                self._watching.enter_context(WriteGuard(norms.forget))
        return self._pager.norms

    def expect_weights(self, user: object, weights: Iterable[Tensor]) -> None:
        """Call before a forward pass, and ``release`` within the step."""
        self._open(user).expect(weights)

    def expect_gradients(self, user: object) -> None:
        """Call before the backward pass that completes them, and ``release`` within the step."""
        self._open(user).notes_writes = True

    def squares(self, tensors: Iterable[Tensor], may_wait: bool) -> list[Callable[[], float]]:
        """For each tensor as it is now, a function that gives its sum of squares. Call them before ``release``."""
        self._settle()
        norms = self._pager.norms or Norms(self._store, self._pager)
        norms.notes_writes = False
        may_wait = may_wait and self._store.on_disk and norms is self._pager.norms
        return [norms.squares(tensor, may_wait) for tensor in tensors]

    def _settle(self) -> None:
        if self._link is not None:
            self._link.settle()

    def release(self, user: object) -> None:
        self._users.discard(user)
        if not self._users:
            self.close()

    def close(self) -> None:
        self._users.clear()
        self._pager.norms = None
        self._watching.close()
