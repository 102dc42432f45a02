"""Puts a command line in one form, so that the rest of the package reads a single spelling."""

from collections import deque
from collections.abc import Sequence

_FLAGS = ("-h", "--help", "--print_config")
_RECIPE_OPTIONS = ("-c", "--config")


def take(args: Sequence[str], *names: str) -> tuple[list[str], list[str]]:
    """The values of the options ``names`` in a normalized command line, and the rest of it."""
    values = [arg.partition("=")[2] for arg in args if arg.partition("=")[0] in names]
    return values, [arg for arg in args if arg.partition("=")[0] not in names]


def recipes_and_options(args: Sequence[str]) -> tuple[list[str], list[str]]:
    return take(normalize(args), *_RECIPE_OPTIONS)


def normalize(args: Sequence[str]) -> list[str]:
    """Spell every option ``--name=value``."""
    options = []
    pending = deque(args)
    while pending:
        arg = pending.popleft()
        if not arg.startswith("-"):
            arg = f"--config={arg}"
        elif "=" not in arg and arg not in _FLAGS and pending and not pending[0].startswith("--"):
            arg = f"{arg}={pending.popleft()}"
        options.append(arg)
    return options
