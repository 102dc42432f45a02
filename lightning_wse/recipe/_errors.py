"""Tells a user's mistake, which needs a short message, from a fault in code, which needs its traceback."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator

from jsonargparse import ArgumentError
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_wse import MemoryXError

# The packages that check settings. A frame from any other package is the user's own code.
_FRAMEWORK = sys.stdlib_module_names | {
    "fsspec",
    "h5py",
    "jsonargparse",
    "lightning",
    "lightning_utilities",
    "lightning_wse",
    "tensorboard",
    "torch",
    "yaml",
}


class UsageError(Exception):
    """The command line, or a file that it names, is wrong."""


class PlacedError(UsageError):
    """Its message already says which file and phase."""


@contextlib.contextmanager
def placed(place: str, spell: Callable[[str], str] = str) -> Iterator[None]:
    """Puts ``place`` before the message of a mistake. Any other error keeps its class and its traceback."""
    try:
        yield
    except PlacedError:
        raise
    except Exception as error:
        message = describe_mistake(error)
        if message is None or not place:
            raise
        raise PlacedError(f"{place}: {spell(message)}") from error


@contextlib.contextmanager
def under_key(key: str) -> Iterator[None]:
    """For a constructor's complaint, which knows its argument but not its section."""
    try:
        yield
    except (ValueError, OSError) as error:
        if involves_user_code(error):
            raise
        raise UsageError(f"{key}: {error}") from error


def describe_mistake(error: Exception) -> str | None:
    """The message for ``error`` if the user can mend it without a traceback, else ``None``."""
    if isinstance(error, (UsageError, MemoryXError)):
        return str(error)
    refusal = isinstance(error, (ArgumentError, MisconfigurationException, ValueError, OSError))
    return str(error) if refusal and not involves_user_code(error) else None


def involves_user_code(error: BaseException) -> bool:
    """Whether ``error``, or one that it wraps, passed through the user's own code."""
    for link in _chain(error):
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(link.__traceback__))
        # A module that does not compile leaves no frame.
        if isinstance(link, SyntaxError) or any(name.partition(".")[0] not in _FRAMEWORK for name in modules):
            return True
    return False


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
