"""Keeps in MemoryX the unfinished gradient of a weight that is used more than once.

Autograd holds each such sum until the weight's last use. After two forward passes, that is every gradient at once.
"""

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from lightning_wse.streaming import _torch
from lightning_wse.streaming._pager import Pager
from lightning_wse.streaming._sizes import KIB
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import Layout, is_plain

_SMALLEST = 4 * KIB


class _Sum:
    """Autograd is handed the first term, in the store. The others are added to it in place, in autograd's order."""

    def __init__(self, terms: int, store: Store, pager: Pager) -> None:
        self._terms = terms
        self._store = store
        self._pager = pager
        self._total: Tensor | None = None
        self._left_to_autograd = False

    def add(self, index: int, gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...] | None:
        term, total = gradients[index], self._total
        self._terms -= 1
        if not self._terms:
            self._total = None  # Autograd then owns it, and makes it the gradient without a copy.
        if term is None or self._left_to_autograd:
            return None
        if total is not None:
            total.add_(term)
            return *gradients[:index], None, *gradients[index + 1 :]
        if not is_plain(term):
            self._left_to_autograd = True
            return None
        with _torch.unobserved():
            total = self._store.empty(Layout.like(term))
            self._pager.copy(total, term)
        self._total = total if self._terms else None
        return *gradients[:index], total, *gradients[index + 1 :]


@contextlib.contextmanager
def summing_in_store(outputs: Iterable[Any], store: Store, pager: Pager) -> Iterator[None]:
    """Around a backward pass from ``outputs`` that accumulates into every weight."""
    with contextlib.ExitStack() as hooks:
        for edges in _edges_to_weights(outputs, store):
            if len(edges) > 1:
                total = _Sum(len(edges), store, pager)
                for node, index in edges:
                    hooks.enter_context(node.register_hook(functools.partial(total.add, index)))
        yield


def _edges_to_weights(outputs: Iterable[Any], store: Store) -> list[list[tuple[Node, int]]]:
    edges: dict[Node, list[tuple[Node, int]]] = collections.defaultdict(list)
    roots: list[Any] = [each.grad_fn if isinstance(each, Tensor) else each.node for each in outputs]
    if None in roots:
        return []  # A leaf among the outputs gets a term that comes from no node.
    seen = set(roots)
    pending = list(seen)
    while pending:
        node = pending.pop()
        for index, (following, _) in enumerate(node.next_functions):
            if following is not None and not following.next_functions:
                edges[following].append((node, index))
            elif following is not None and following not in seen:
                seen.add(following)
                pending.append(following)
    weights = {leaf: getattr(leaf, "variable", None) for leaf in edges if leaf not in seen}
    return [
        edges[leaf]
        for leaf, weight in weights.items()
        if isinstance(weight, Tensor) and store.holds(weight) and weight.nbytes >= _SMALLEST
    ]
