"""What the reader and the writer of .mdl files agree on."""

import math
from collections.abc import Iterator

import numpy as np
import torch

TYPE = "__H5_TYPE__"
# Our own attributes, which Cerebras's loader passes over.
VERSION = 1
VERSION_KEY = "lightning_wse_format"
# The CRC-32 of `__spec__`, and then that of each leaf in its order.
CHECKSUMS_KEY = "lightning_wse_checksums"
# On a leaf whose type or dtype the format lacks: what its stand-in must be turned back into.
ORIGINAL = "lightning_wse_type"
DTYPES = {str(value).removeprefix("torch."): value for value in vars(torch).values() if isinstance(value, torch.dtype)}

ALIGNMENT = 64
PIECE = 4 * 2**20


def pieces(shape: tuple[int, ...], itemsize: int) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cover an array in C order, at most ``PIECE`` bytes at a time."""
    if not shape:
        yield ()
    elif 0 not in shape:
        axis = next((n for n in range(len(shape)) if math.prod(shape[n + 1 :]) * itemsize <= PIECE), len(shape) - 1)
        step = max(1, PIECE // (math.prod(shape[axis + 1 :]) * itemsize))
        for outer in np.ndindex(*shape[:axis]):
            for start in range(0, shape[axis], step):
                yield (*outer, slice(start, start + step))


def bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
