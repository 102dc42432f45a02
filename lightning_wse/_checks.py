"""Checks of arguments that every layer needs. Each error names the argument at fault."""

import difflib
import math
from collections.abc import Collection, Iterable
from numbers import Real
from typing import Any


def is_integer(value: object, least: int = 0) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def given(**values: Any) -> dict[str, Any]:
    """The arguments that are not None, for the checks here."""
    return {name: value for name, value in values.items() if value is not None}


def nearest(name: str, valid: Iterable[str]) -> str:
    """A sentence to append, or nothing if no name is near."""
    return "".join(f" Did you mean {each!r}?" for each in difflib.get_close_matches(name, list(valid), 1))


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(value == choice for choice in choices):
        listed = "one of " * (len(choices) > 1) + ", ".join(map(repr, choices))
        hint = nearest(str(value), (each for each in choices if isinstance(each, str)))
        raise ValueError(f"{name} is {value!r}; use {listed}.{hint}")


def check_at_least(least: int, **values: object) -> None:
    for name, value in values.items():
        if not is_integer(value, least):
            raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")


def check_counts(least: int, **counts: object) -> None:
    """Each may also be None."""
    check_at_least(least, **given(**counts))


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if not is_integer(size, 1):
            raise ValueError(f"{name} must be a positive integer, not {size!r}.")


def check_limit(name: str, value: int, limit: int) -> None:
    if value > limit:
        raise ValueError(f"{name} is {value}, and the limit is {limit}.")


def check_positive(**values: object) -> None:
    for name, value in values.items():
        if not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise ValueError(f"{name} must be positive, not {value!r}.")


def check_thresholds(**thresholds: object) -> None:
    """Positive too, but None and infinity also pass."""
    for name, value in given(**thresholds).items():
        if not (isinstance(value, int | float) and value > 0):
            raise ValueError(f"{name} must be a positive number, not {value!r}.")


def check_rates(**rates: float) -> None:
    for name, rate in rates.items():
        if not 0 <= rate < 1:
            raise ValueError(f"{name} must be at least 0 and below 1, not {rate!r}.")


def check_switches(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, bool):  # The text "false" would count as true.
            raise ValueError(f"{name} must be true or false, not {value!r}.")


def wrong_version(what: str, found: object, known: int) -> str:
    """The message for a stored format of another release."""
    return f"{what} has format version {found!r}, and this release reads version {known}. Upgrade lightning-wse."
