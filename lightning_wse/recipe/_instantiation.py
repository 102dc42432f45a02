"""Builds the objects of a parsed config, and raises a constructor's own exception if one fails."""

from collections.abc import Callable, Sequence
from functools import update_wrapper
from typing import Any

from jsonargparse import ArgumentParser, Namespace

Instantiator = tuple[Callable[..., Any], type, bool]


def instantiate(parser: ArgumentParser, config: Namespace, instantiators: Sequence[Instantiator]) -> Namespace:
    """jsonargparse reports a failed constructor as a type mismatch, which loses its class and its traceback."""
    failures: list[Exception] = []
    recorded = [(_Recorded(build, failures), *scope) for build, *scope in (*instantiators, (_construct, object, True))]
    try:
        return parser.instantiate(config, instantiators=recorded)
    except ValueError:
        if not failures:
            raise
    raise failures[0]


class _Recorded:
    """A class and not a closure, since a model may keep it inside a callable argument and then be pickled."""

    def __init__(self, build: Callable[..., Any], failures: list[Exception]) -> None:
        # jsonargparse chooses the arguments by the signature.
        update_wrapper(self, build, updated=())
        self._build = build
        self._failures = failures

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._build(*args, **kwargs)
        except Exception as error:
            self._failures.append(error)
            raise


def _construct(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    return cls(*args, **kwargs)
