"""Documents for a decoder: packed, one to a row or of variable length, and with infilling."""

import math
from typing import Any

import numpy as np

from lightning_wse.data._preprocess import _packing
from lightning_wse.data._preprocess._config import Config
from lightning_wse.data._preprocess._errors import Unusable
from lightning_wse.data._preprocess._mode import EMPTY, TOO_LONG, TOO_SHORT, Example, Mode
from lightning_wse.data._preprocess._tokenizer import Tokenizer
from lightning_wse.data._preprocess._turns import Turn

_FIM_MARKS = ("fim_prefix_tok", "fim_suffix_tok", "fim_middle_tok")
# Cutting a text inside a word gives it more tokens.
_FIM_SLACK = 6


def document(example: Example) -> Turn:
    whole = Turn("text", [region for turn in example.turns for region in turn.weighted(1)])
    whole = whole.stripped(start=example.first, end=example.last)
    if not whole.regions:
        raise Unusable(EMPTY)
    return whole


def long_enough(pieces: list[np.ndarray], least: int, example: Example) -> list[np.ndarray]:
    kept = [piece for piece in pieces if piece.shape[1] >= least]
    if not kept:
        raise Unusable(TOO_SHORT)
    example.dropped.extend([f"a piece {TOO_SHORT}"] * (len(pieces) - len(kept)))
    return kept


class Documents(Mode):
    """Each is cut on its own. With `use_vsl` the pieces then share rows."""

    keys = frozenset(
        {"pack_sequences", "use_vsl", "fold_long_doc", "short_seq_prob", "min_sequence_len", "semantic_loss_weight"}
    )

    def _tokens(self, example: Example) -> np.ndarray:
        head, tail = (_packing.sequence(each, 1) for each in self._ends(example))
        return np.concatenate([head, self._weighted(document(example).regions), tail], axis=1)

    def encode(self, example: Example) -> list[Any]:
        tokens = self._tokens(example)
        if not self.dataset.fold_long_doc and (
            tokens.shape[1] > self.length + 1 or not example.first or not example.last
        ):
            raise Unusable(TOO_LONG)
        pieces, rest = _packing.cut(tokens, self.length, self.settings.short_seq_prob, example.rng)
        if not pieces:
            return long_enough([rest], max(self.settings.min_sequence_len, 2), example)
        # Only a remainder can be too short: the others are as long as was asked.
        if 1 < rest.shape[1] < self.settings.min_sequence_len:
            example.dropped.append(f"a piece {TOO_SHORT}")
        elif rest.shape[1] > 1:
            pieces.append(rest)
        return pieces

    def groups(self, items: list[Any]) -> list[_packing.Group]:
        return _packing.longest_first(items, self.length) if self.use_vsl else super().groups(items)


class Packed(Documents):
    """One stream, with EOS after each document."""

    keys = frozenset({"split_text_to_tokenize", "short_seq_prob", "semantic_loss_weight"})

    def encode(self, example: Example) -> list[Any]:
        return [self._tokens(example)]

    def join(
        self, items: list[Any], rest: list[list[int]], rng: np.random.Generator, *, last: bool
    ) -> tuple[list[Any], list[list[int]], str | None]:
        stream = np.concatenate([np.array(rest, np.int32).reshape(2, -1), *items], axis=1)
        pieces, tail = _packing.cut(stream, self.length, self.settings.short_seq_prob, rng)
        if not last or tail.shape[1] < 2:
            return pieces, tail.tolist(), None
        if self.dataset.split_text_to_tokenize:
            return pieces, [], "an incomplete last row, which split_text_to_tokenize drops"
        return [*pieces, tail], [], None


class Infilling(Documents):
    """Documents are cut into texts that fit a row, since a middle is of no use without its prefix and suffix."""

    keys = frozenset(
        {"training_objective", "pack_sequences", "use_vsl", "min_sequence_len", "fim_rate", "spm_rate", *_FIM_MARKS}
    )

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        if self.dataset.fim_rate is None:
            raise ValueError("dataset.fim_rate: infilling needs the share of texts that it applies to, such as 0.5.")
        self._marks = [tokenizer.single(getattr(self.dataset, key), f"dataset.{key}") for key in _FIM_MARKS]
        self._room = self.length - len(tokenizer.before) - len(self._marks) - _FIM_SLACK
        if self._room < _FIM_SLACK:
            raise ValueError(f"processing.max_seq_length: {self.length} leaves infilling no room. Raise it.")

    def encode(self, example: Example) -> list[Any]:
        texts, pieces = self._fitting(document(example).text), []
        for number, (text, ids) in enumerate(texts, 1):
            ends = number == len(texts) and example.last
            if example.rng.random() < (self.dataset.fim_rate or 0):
                rearranged = self._rearranged(text, example.rng)
                if len(self.tokenizer.before) + len(rearranged) <= self.length:
                    ids, ends = rearranged, True
            pieces.append(_packing.sequence([*self.tokenizer.before, *ids, *[self.tokenizer.eos or 0] * ends], 1))
        return long_enough(pieces, max(self.settings.min_sequence_len, 2), example)

    def _fitting(self, text: str) -> list[tuple[str, list[int]]]:
        ids = self.tokenizer.encode(text)
        if len(ids) <= self._room or len(text) == 1:
            return [(text, ids)]
        # A little short of a row, so that few have to be cut again.
        step = math.ceil(len(text) / math.ceil(len(ids) / (0.9 * self._room)))
        return [each for start in range(0, len(text), step) for each in self._fitting(text[start : start + step])]

    def _rearranged(self, text: str, rng: np.random.Generator) -> list[int]:
        low, high = sorted(rng.integers(len(text) + 1, size=2))
        prefix, middle, suffix = map(self.tokenizer.encode, (text[:low], text[low:high], text[high:]))
        before_prefix, before_suffix, before_middle = self._marks
        if rng.random() < self.dataset.spm_rate:
            return [before_prefix, before_suffix, *suffix, before_middle, *prefix, *middle]
        return [before_prefix, *prefix, before_suffix, *suffix, before_middle, *middle]

    def groups(self, items: list[Any]) -> list[_packing.Group]:
        if not self.dataset.pack_sequences:
            return super().groups(items)
        # Nothing may follow a text that has no EOS, since the rest of its document is elsewhere.
        ended, unended = (
            [each for each in items if (each[0, -1] == self.tokenizer.eos) == flag] for flag in (True, False)
        )
        return super().groups(unended) + _packing.longest_first(ended, self.length)
