"""Documents for an encoder, with tokens masked."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_wse.data._preprocess import _packing
from lightning_wse.data._preprocess._config import Config, Dataset
from lightning_wse.data._preprocess._mode import Example, Mode, Row
from lightning_wse.data._preprocess._pretraining import document, long_enough
from lightning_wse.data._preprocess._tokenizer import Tokenizer

MASKING_KEYS = ("mlm_fraction", "excluded_tokens")


class Masking:
    """Of the chosen tokens, 80% become the mask token, 10% a random one, and 10% stay."""

    def __init__(self, tokenizer: Tokenizer, dataset: Dataset) -> None:
        self._mask: Any = getattr(tokenizer.inner, "mask_token_id", None)
        self._share = dataset.mlm_fraction
        if self._mask is None or not tokenizer.size:
            raise ValueError("dataset.training_objective: mlm needs a tokenizer with a mask token, as BERT's has.")
        if not self._share:
            raise ValueError("dataset.mlm_fraction: with 0 nothing would be learned.")
        known: dict[str, int] = getattr(tokenizer.inner, "get_vocab", dict)()
        excluded = [known[token] for token in dataset.excluded_tokens if token in known]
        excluded += getattr(tokenizer.inner, "all_special_ids", [])
        self._is_ordinary = ~np.isin(np.arange(tokenizer.size), excluded)
        self._ordinary = np.flatnonzero(self._is_ordinary)

    def applied(self, ids: np.ndarray, rng: np.random.Generator, most: int) -> tuple[np.ndarray, np.ndarray]:
        """The new ids, and the chosen positions."""
        masked, candidates = ids.copy(), np.flatnonzero(self._is_ordinary[ids])
        count = min(most, len(candidates), max(1, round(len(candidates) * self._share)))
        chosen, draws = np.sort(rng.choice(candidates, count, replace=False)), rng.random(count)
        masked[chosen[draws < 0.9]] = rng.choice(self._ordinary, (draws < 0.9).sum())
        masked[chosen[draws < 0.8]] = self._mask
        return masked, chosen


class Masked(Mode):
    keys = frozenset(
        {"training_objective", "use_vsl", "min_sequence_len", "mlm_with_gather", "ignore_index", *MASKING_KEYS}
    )
    needs_eos = False

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self._masking = Masking(tokenizer, self.dataset)
        self._room = self.length - len(tokenizer.before) - len(tokenizer.after)
        if self._room < 1:
            raise ValueError(f"processing.max_seq_length: {self.length} holds only the special tokens. Raise it.")
        rows = ["input_ids", "attention_mask", *["attention_span", "position_ids"] * self.use_vsl]
        labels = ["labels", *["masked_lm_positions", "masked_lm_mask"] * self.dataset.mlm_with_gather]
        self.features = {"features": rows, "labels_features": labels}

    def encode(self, example: Example) -> list[Any]:
        tokenizer, ids = self.tokenizer, self.tokenizer.encode(document(example).text)
        bodies = (ids[start : start + self._room] for start in range(0, len(ids), self._room))
        pieces = [_packing.sequence([*tokenizer.before, *body, *tokenizer.after], 1) for body in bodies]
        return long_enough(pieces, self.settings.min_sequence_len, example)

    def rows(self, items: list[Any], rng: np.random.Generator) -> Iterator[Row]:
        for group in _packing.longest_first(items, self.length) if self.use_vsl else self.groups(items):
            tokens = np.concatenate(group, axis=1)
            data, used = np.zeros((len(self.features["features"]), self.length), np.int32), tokens.shape[1]
            data[0, used:], data[:2, :used] = self.tokenizer.pad, tokens
            if self.use_vsl:
                data[2:, :used] = _packing.spans([each.shape[1] for each in group])
            data[0, :used], chosen = self._masking.applied(tokens[0], rng, used)
            yield {"data": data, "labels": self._labels(tokens[0, chosen], chosen)}

    def with_loss(self, row: Row, mask: np.ndarray) -> int:
        last = row["labels"][-1]
        return int(np.count_nonzero(last if self.dataset.mlm_with_gather else last != self.dataset.ignore_index))

    def _labels(self, ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
        if not self.dataset.mlm_with_gather:
            labels = np.full((1, self.length), self.dataset.ignore_index, np.int32)
            labels[0, positions] = ids
            return labels
        labels = np.zeros((3, max(1, math.ceil(self.length * self.dataset.mlm_fraction))), np.int32)
        labels[:, : len(ids)] = ids, positions, np.ones_like(ids)
        return labels
