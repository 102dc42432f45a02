"""What can be wrong with a record, and a way to report a library's complaint."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

_T = TypeVar("_T")


class BadRecord(ValueError):
    """It stops the run, unless bad records are skipped."""


class Undecodable(BadRecord):
    """A line that is not JSON."""


class Unusable(Exception):
    """A sound record that gives no sample. The message is the reason, by which such records are counted."""


def attempt(what: str, call: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
    """The error is raised unchained, since another package's frames would make it look like a fault in code."""
    try:
        return call(*args, **kwargs)
    except Exception as error:
        cause = f" ({error.__cause__!s:.200})" if error.__cause__ else ""
        problem = f"{what}: {type(error).__name__}: {str(error).strip():.400}{cause}"
    raise ValueError(problem)


@contextlib.contextmanager
def needing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        advice = "Install the extra that has it: pip install 'lightning-wse[hf]'"
        raise ValueError(f"Preprocessing needs the package {error.name}. {advice}") from None
