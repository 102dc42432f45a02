"""A sampler's indices as compact bytes. Not a pickle, since reading a checkpoint must not run code."""

import json
import zlib
from typing import Any

import numpy as np
import torch

_SCALARS = {int, float, bool, str, type(None)}
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict}


def pack(value: Any, most: int) -> bytes:
    """Raises ValueError for over ``most`` items in all, and TypeError for what `unpack` could not rebuild."""

    def count(items: int) -> None:
        nonlocal most
        most -= items
        if most < 0:
            raise ValueError("too many items")

    def tagged(each: Any) -> Any:
        kind = type(each)
        if kind in _SCALARS:
            return each
        if kind is dict:
            return ["dict", [tagged(pair) for pair in each.items()]]
        if kind in (list, tuple):
            if len(each) > most or set(map(type, each)) <= _SCALARS:
                count(len(each) or 1)
                return [kind.__name__, each]
            return [kind.__name__, [tagged(item) for item in each]]
        if kind in (torch.Tensor, np.ndarray) or issubclass(kind, np.generic):
            array = np.asarray(each.detach().cpu() if kind is torch.Tensor else each)
            if array.dtype.kind in "biuf":
                count(array.size)
                return [kind.__name__, array.ravel().tolist(), array.dtype.str, array.shape]
        raise TypeError(f"cannot pack a {kind.__name__}")

    return zlib.compress(json.dumps(tagged(value), separators=(",", ":")).encode(), 1)


def unpack(packed: bytes) -> Any:
    return _untagged(json.loads(zlib.decompress(packed)))


def _untagged(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, items, *layout = value
    if not layout:
        return _CONTAINERS[kind](map(_untagged, items))
    array = np.array(items, layout[0]).reshape(layout[1])
    return torch.from_numpy(array) if kind == "Tensor" else array if kind == "ndarray" else array[()]
