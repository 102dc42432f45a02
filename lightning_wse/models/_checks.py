"""Checks on model arguments, each of which names the argument at fault."""

import difflib
from collections.abc import Collection


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if any(value == choice for choice in choices):
        return
    nearest = difflib.get_close_matches(str(value), [str(choice) for choice in choices], n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}.{hint}")


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive integer, not {size!r}.")


def check_positive(**values: float) -> None:
    for name, value in values.items():
        if not value > 0:
            raise ValueError(f"{name} must be positive, not {value!r}.")


def check_rates(**rates: float) -> None:
    for name, rate in rates.items():
        if not 0 <= rate < 1:
            raise ValueError(f"{name} must be at least 0 and below 1, not {rate!r}.")
