"""Learns the order in which weights are used, so that no list of layers is needed."""

from collections import deque
from collections.abc import Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

_MOST_AHEAD = 32
_MOST_REMEMBERED = 200_000


class Order(Generic[Key]):
    """Predicts from the last two keys, which is enough to tell the forward pass from the backward pass."""

    def __init__(self, window: int) -> None:
        self._window = window
        self._follower: dict[tuple[Key | None, Key | None], tuple[Key, int]] = {}
        self._recent: tuple[Key | None, Key | None] = (None, None)
        self._frontier: tuple[Key | None, Key | None] = (None, None)
        self._ahead: deque[tuple[Key, int]] = deque()

    @property
    def expected(self) -> list[Key]:
        """The keys that should come next: at least one if any is known, and otherwise at most a window of bytes."""
        return [key for key, _ in self._ahead]

    def observe(self, key: Key, nbytes: int) -> list[Key]:
        """Record a use, and return the keys that have just come into the window."""
        if key == self._recent[1]:
            return []
        if len(self._follower) > _MOST_REMEMBERED:
            self._follower.clear()
        self._follower[self._recent] = key, nbytes
        self._recent = self._recent[1], key
        if not self._ahead or self._ahead.popleft()[0] != key:
            self._ahead.clear()
            self._frontier = self._recent
        room = self._window - sum(size for _, size in self._ahead)
        fresh = []
        while len(self._ahead) < _MOST_AHEAD and (follower := self._follower.get(self._frontier)):
            room -= follower[1]
            if room < 0 and self._ahead:
                break
            self._ahead.append(follower)
            self._frontier = self._frontier[1], follower[0]
            fresh.append(follower[0])
        return fresh
