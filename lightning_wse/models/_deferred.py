"""Tensors that are read or computed only when their turn comes, so that a model passes through one at a time."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Deferred:
    """``load`` may return a view of a file or of a live weight, so its result is never edited."""

    like: Tensor  # On the meta device.
    load: Callable[[], Tensor]

    @property
    def shape(self) -> torch.Size:
        return self.like.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype


# Tied weights are one object under several names.
Weights = dict[str, Deferred]


def held(tensor: Tensor) -> Deferred:
    return Deferred(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), lambda: tensor.detach().cpu())


def held_weights(state: Mapping[str, object]) -> Weights:
    seen: dict[object, Deferred] = {}
    return {
        name: seen.setdefault((each.untyped_storage(), each.storage_offset(), each.shape, each.stride()), held(each))
        for name, each in state.items()
        if isinstance(each, Tensor)
    }


def derived(change: Callable[..., Tensor], *sources: Deferred) -> Deferred:
    return Deferred(change(*(each.like for each in sources)), lambda: change(*(each.load() for each in sources)))


def cast(weights: Weights, dtype: torch.dtype) -> Weights:
    """Rotary frequencies stay as they are: positions would multiply their error."""
    floats = {each: name for name, each in weights.items() if each.dtype.is_floating_point and "inv_freq" not in name}
    made = {each: derived(functools.partial(_converted, name, dtype), each) for each, name in floats.items()}
    return {name: made.get(each, each) for name, each in weights.items()}


def _converted(name: str, dtype: torch.dtype, tensor: Tensor) -> Tensor:
    result = tensor.to(dtype)
    if result is not tensor and not tensor.is_meta and not is_finite(result) and is_finite(tensor):
        kind = str(dtype).removeprefix("torch.")
        raise ValueError(f"{name} has values too large for {kind}. Choose bfloat16 or float32 as the dtype.")
    return result


def is_finite(tensor: Tensor) -> bool:
    """By its extremes, which take no memory and pass a NaN on."""
    return not tensor.is_floating_point() or not tensor.numel() or all(each.isfinite() for each in tensor.aminmax())


def check_shapes(found: Mapping[str, Deferred], expected: Mapping[str, Deferred]) -> None:
    problems = {
        "are missing": [name for name in expected if name not in found],
        "have no place in the model": [name for name in found if name not in expected],
        "have another shape": [
            f"{name} ({list(found[name].shape)}, not {list(each.shape)})"
            for name, each in expected.items()
            if found.get(name, each).shape != each.shape
        ],
    }
    if notes := [f"{len(names)} {what}, such as {names[0]}" for what, names in problems.items() if names]:
        raise ValueError(f"the weights do not fit the config: {'; '.join(notes)}.")
