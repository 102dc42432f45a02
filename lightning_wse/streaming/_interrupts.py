"""Python discards an exception raised inside a weak reference's callback, and the engine runs many of those."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


class Interrupts:
    """Keeps a Ctrl-C that lands in such a callback, to be raised at the next step."""

    def __init__(self) -> None:
        self._missed = False

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        previous = sys.unraisablehook

        def hook(unraisable: Any) -> None:
            if issubclass(unraisable.exc_type, KeyboardInterrupt):
                self._missed = True
            else:
                previous(unraisable)

        self._missed, sys.unraisablehook = False, hook
        try:
            yield
        finally:
            sys.unraisablehook = previous

    def raise_missed(self) -> None:
        if self._missed:
            self._missed = False
            raise KeyboardInterrupt
