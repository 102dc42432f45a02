"""Checks that only optimizers and schedulers need. Their numbers may be tensors."""

import math
import numbers
from collections.abc import Sequence
from typing import Any


def check_number(name: str, value: Any, *, positive: bool = False, below: float = math.inf) -> None:
    if isinstance(value, bool) or (not isinstance(value, numbers.Real) and not hasattr(value, "item")):
        raise ValueError(f"{name} must be a number, not {value!r}.")
    if not 0 <= value < below or (positive and not value):
        upper = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{name} must be {'above' if positive else 'at least'} 0 and {upper}, not {value!r}.")


def check_numbers(**values: Any) -> None:
    for name, value in values.items():
        check_number(name, value)


def check_pair(name: str, values: Any, below: float = math.inf) -> None:
    if not isinstance(values, Sequence) or len(values) != 2:
        raise ValueError(f"{name} must be two numbers, not {values!r}.")
    for index, value in enumerate(values):
        check_number(f"{name}[{index}]", value, below=below)


def as_names(name: str, value: Any) -> list[str]:
    """A string or several, as a list."""
    names = list(value) if isinstance(value, (list, tuple, set, frozenset)) else [value]
    if not names or not all(isinstance(each, str) and each for each in names):
        raise ValueError(f"{name} must be a string or a list of strings, and not empty; found {value!r}.")
    return names
