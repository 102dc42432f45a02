"""A cheap check that a batch read after a resume is the one that the stopped run read."""

import itertools
import zlib
from collections.abc import Iterator, Mapping

import numpy as np
import torch

_LEAVES = 16
_SAMPLES = 257


def fingerprint(batch: object) -> int:
    checksum = 0
    for leaf in itertools.islice(_leaves(batch), _LEAVES):
        checksum = zlib.crc32(leaf, checksum)
    return checksum


def _leaves(value: object) -> Iterator[bytes]:
    if type(value) is torch.Tensor:
        if value.is_cpu and value.layout == torch.strided and not value.is_nested and not value.is_quantized:
            flat = value.detach().reshape(-1)
            # An odd stride does not keep to one column.
            yield repr(flat[:: len(flat) // _SAMPLES | 1].tolist()).encode()
    elif isinstance(value, np.ndarray):
        if not value.dtype.hasobject:
            yield value.flat[:: value.size // _SAMPLES | 1].tobytes()
    elif isinstance(value, (str, int, float)):
        yield ascii(value).encode()
    elif isinstance(value, (Mapping, list, tuple)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(each)
