"""A shuffle of any size in constant memory."""

import numpy as np

_ROUNDS = 8


def permuted(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The values at ``positions`` of a random order of `range(size)`: a Feistel network, repeated until in range."""
    half = np.uint64(max(((size - 1).bit_length() + 1) // 2, 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = np.random.SeedSequence(seed).generate_state(_ROUNDS, np.uint64)
    values, outside = positions.astype(np.uint64), np.ones(len(positions), bool)
    while outside.any():
        left, right = values[outside] >> half, values[outside] & mask
        for key in keys:
            left, right = right, left ^ (_mixed(right + key) & mask)
        values[outside] = left << half | right
        outside = values >= size
    return values.astype(np.int64)


def _mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values ^ values >> np.uint64(31)
