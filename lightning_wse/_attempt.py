"""Reports a library's complaint as a mistake in the input."""

from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")


def attempt(what: str, call: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
    """The error is raised unchained, since another package's frames would make it look like a fault in code."""
    try:
        return call(*args, **kwargs)
    except Exception as error:
        cause = f" ({error.__cause__!s:.200})" if error.__cause__ else ""
        problem = f"{what}: {type(error).__name__}: {str(error).strip():.400}{cause}"
    raise ValueError(problem)
