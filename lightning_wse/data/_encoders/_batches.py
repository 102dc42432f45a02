"""The entries of the encoders' batches."""

import math
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Sample = dict[str, np.ndarray]
INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def padded(values: ArrayLike, length: int, fill: int = 0, dtype: type = np.int64) -> np.ndarray:
    row: np.ndarray = np.full(length, fill, dtype)
    row[: np.size(values)] = values
    return row


def ones(count: int, length: int, dtype: type = np.float32) -> np.ndarray:
    return (np.arange(length) < count).astype(dtype)


def inputs(ids: ArrayLike, segments: ArrayLike, length: int, pad: int) -> Sample:
    return {
        "input_ids": padded(ids, length, pad),
        "attention_mask": ones(np.size(ids), length, np.int64),
        "token_type_ids": padded(segments, length),
    }


def out_of_range(name: str, values: np.ndarray, below: int | None) -> str | None:
    """What is wrong, if anything is."""
    below = below or 2**31
    if not (outside := (values < 0) | (values >= below)).any():
        return None
    return f"{name} holds {values[outside][0]}, and its values must be from 0 to {below - 1}."


def checksum(counts: Iterable[int], samples: Iterable[Sample]) -> str:
    """Of what was read, so that it is the same wherever a file lies and however it was saved."""
    found = zlib.crc32(repr(list(counts)).encode())
    for sample in samples:
        found = zlib.crc32(b"".join(np.asarray(each, "<f8").tobytes() for each in sample.values()), found)
    return f"{found:08x}"


def example(length: int | None, names: Iterable[str] = INPUTS, **shapes: tuple[int, ...]) -> dict[str, Tensor] | None:
    """A batch of one sample."""
    if length is None:
        return None
    every = dict.fromkeys(names, (length,)) | shapes
    return {name: torch.zeros(1, *shape, dtype=torch.long) for name, shape in every.items()}


def masked_example(length: int | None, names: Iterable[str], count: int | None = None, **more: Any) -> Any:
    """Where only the files say how many tokens are predicted, it is the usual 15%."""
    predicted = (count or math.ceil(0.15 * (length or 0)),)
    return example(
        length, names, **dict.fromkeys(("labels", "masked_lm_positions", "masked_lm_mask"), predicted), **more
    )


def longest(config: Any) -> int | None:
    return getattr(config, "max_position_embeddings", None)


def taken_from(model: Mapping[str, Any], kinds: Mapping[str, type]) -> dict[str, Any]:
    """A value of another kind is left for the model to refuse, under its own name."""
    return {key: model[key] for key, kind in kinds.items() if type(model.get(key)) is kind}
