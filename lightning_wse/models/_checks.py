"""Checks that only models need, each of which names the argument at fault."""

import inspect
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from lightning_wse._checks import check_choice, check_sizes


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
