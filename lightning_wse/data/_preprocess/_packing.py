"""Cuts sequences and lays them out in rows. A sequence is an array of token ids over their loss weights."""

from collections.abc import Sequence

import numpy as np

from lightning_wse.data._dataset import ROWS

Group = list[np.ndarray]


def sequence(ids: Sequence[int] | np.ndarray, weights: Sequence[int] | np.ndarray | int) -> np.ndarray:
    made = np.empty((2, len(ids)), np.int32)
    made[0], made[1] = ids, weights
    return made


def cut(tokens: np.ndarray, length: int, short: float, rng: np.random.Generator) -> tuple[Group, np.ndarray]:
    """Pieces of ``length`` inputs, or fewer with probability ``short``, and the rest. Neighbours share one token."""
    pieces: Group = []
    start = 0
    while True:
        inputs = int(rng.integers(1, length)) if short and rng.random() < short else length
        if start + inputs >= tokens.shape[1]:
            return pieces, tokens[:, start:]
        pieces.append(tokens[:, start : start + inputs + 1])
        start += inputs


def longest_first(pieces: Group, length: int) -> list[Group]:
    """Model Zoo's packing of documents: each joins the last row if it fits there."""
    groups: list[Group] = []
    room = 0
    for piece in sorted(pieces, key=lambda each: -each.shape[1]):
        if piece.shape[1] > room:
            groups.append([])
            room = length
        groups[-1].append(piece)
        room -= piece.shape[1]
    return groups


def into_earlier(pieces: Group, length: int) -> list[Group]:
    """Model Zoo's packing of examples: from the last on, each row joins the nearest earlier one that has room."""
    groups = [[piece] for piece in pieces]
    sizes = np.array([piece.shape[1] for piece in pieces])
    for index in range(len(groups) - 1, 0, -1):
        fits = sizes[index - 1 :: -1] <= length - sizes[index]
        if fits[nearest := int(fits.argmax())]:
            groups[index - 1 - nearest] += groups[index]
            sizes[index - 1 - nearest] += sizes[index]
            groups[index] = []
    return [group for group in groups if group]


def decoder_features(use_vsl: bool) -> list[str]:
    return list(ROWS if use_vsl else ROWS[:3])


def decoder_row(group: Group, length: int, pad: int, use_vsl: bool) -> np.ndarray:
    ids, weights = group[0] if len(group) == 1 else np.concatenate(group, axis=1)
    row, used = np.zeros((5 if use_vsl else 3, length), np.int32), len(ids) - 1
    row[0:3:2, used:] = pad
    row[0, :used], row[1, :used], row[2, :used] = ids[:-1], weights[1:], ids[1:]
    if use_vsl:
        sizes = [each.shape[1] for each in group]
        row[3:, :used] = spans([*sizes[:-1], sizes[-1] - 1])
    return row


def spans(sizes: Sequence[int]) -> np.ndarray:
    """`attention_span` over `position_ids`."""
    positions = np.concatenate([np.arange(size) for size in sizes])
    return np.stack([np.repeat(sizes, sizes) - 1 - positions, positions])
