"""T5's objective: spans leave the input, each for a sentinel, and the target lists them after their sentinels."""

import bisect

import numpy as np

_NOISE_SHARE = 0.15
_MEAN_SPAN = 3


def noise_of(length: int) -> tuple[int, int]:
    """How many tokens of a piece are taken out, and in how many spans."""
    tokens = max(round(length * _NOISE_SHARE), 1)
    return tokens, max(round(tokens / _MEAN_SPAN), 1)


def longest_piece(src_length: int, tgt_length: int) -> int:
    """The most tokens whose input and target fit, each with an end token."""

    def overflows(length: int) -> bool:
        tokens, spans = noise_of(length)
        return length - tokens + spans >= src_length or tokens + spans >= tgt_length

    return bisect.bisect_left(range(1, 2 * src_length), True, key=overflows)


def corrupted(piece: np.ndarray, first_sentinel: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Kept and removed spans take turns, from a kept one on. Sentinels count down."""
    tokens, spans = noise_of(len(piece))
    kept, removed = _parts(len(piece) - tokens, spans, rng), _parts(tokens, spans, rng)
    is_noise = np.repeat(np.tile([False, True], spans), np.column_stack((kept, removed)).ravel())
    sentinels = first_sentinel - np.arange(spans)
    inputs = np.insert(piece[~is_noise], kept.cumsum(), sentinels)
    return inputs, np.insert(piece[is_noise], removed.cumsum() - removed, sentinels)


def _parts(total: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """So many lengths with that sum. Every way to cut it is as likely."""
    cuts = np.sort(rng.permutation(np.arange(1, total))[: count - 1])
    return np.diff(cuts, prepend=0, append=total)
