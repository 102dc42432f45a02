"""Puts a command line in one form, so that the rest of the package reads a single spelling."""

from collections import deque
from collections.abc import Sequence

_FLAGS = ("-h", "--help", "--print_config")
_RECIPE_OPTIONS = ("-c", "--config")


def normalize(args: Sequence[str]) -> list[str]:
    """Spell every option ``--name=value``, with the recipes first so that no file undoes an option."""
    recipes, options = [], []
    pending = deque(args)
    while pending:
        arg = pending.popleft()
        if not arg.startswith("-"):
            arg = f"--config={arg}"
        elif "=" not in arg and arg not in _FLAGS and pending and not pending[0].startswith("--"):
            arg = f"{arg}={pending.popleft()}"
        if arg.partition("=")[0] in _RECIPE_OPTIONS:
            recipes.append(arg)
        else:
            options.append(arg)
    return recipes + options
