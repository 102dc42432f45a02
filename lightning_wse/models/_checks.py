"""Checks on model arguments, each of which names the argument at fault."""

import difflib
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor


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


def given(**values: Any) -> dict[str, Any]:
    """The arguments that are not None, for the checks here."""
    return {name: value for name, value in values.items() if value is not None}


def check_limit(name: str, value: int, limit: int) -> None:
    if value > limit:
        raise ValueError(f"{name} is {value}, and the limit is {limit}.")


def check_positive(**values: object) -> None:
    for name, value in values.items():
        if not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise ValueError(f"{name} must be positive, not {value!r}.")


def check_rates(**rates: float) -> None:
    for name, rate in rates.items():
        if not 0 <= rate < 1:
            raise ValueError(f"{name} must be at least 0 and below 1, not {rate!r}.")


def check_options(name: str, options: Mapping[str, object], taker: Callable[..., object]) -> None:
    """`options`, given as the argument `name`, must fit the keyword-only parameters of `taker`."""
    accepted = {
        key: each for key, each in inspect.signature(taker).parameters.items() if each.kind is each.KEYWORD_ONLY
    }
    for key in options:
        if not accepted:
            raise ValueError(f"{name} has the key {key!r}, but takes none here.")
        check_choice(f"A key of {name}", key, accepted)
    for key, parameter in accepted.items():
        if parameter.default is parameter.empty and key not in options:
            raise ValueError(f"{name} needs the key {key!r}.")


def check_indices(name: str, indices: Tensor, size_name: str, size: int) -> None:
    """Before the lookup, since on a GPU a bad index is an assertion that ends the process."""
    if indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} has the type {indices.dtype}. Convert it to torch.int32 or torch.int64.")
    if indices.is_meta or not indices.numel() or torch.compiler.is_compiling():
        return
    low, high = torch.stack(indices.aminmax()).tolist()
    if low < 0 or high >= size:
        raise ValueError(
            f"Found the id {low if low < 0 else high} in {name}, but {size_name} is {size}. "
            f"Use the {size_name} that the data was made for."
        )


def divide(name: str, value: int, divisor_name: str, divisor: int) -> int:
    check_sizes(**{name: value, divisor_name: divisor})
    if value % divisor:
        raise ValueError(f"{name}={value} must be a multiple of {divisor_name}={divisor}.")
    return value // divisor
