"""Lines of tokens for T5 and the Transformer, whose processors do the rest."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightning_wse.data._preprocess._config import Config
from lightning_wse.data._preprocess._errors import BadRecord, Unusable
from lightning_wse.data._preprocess._mode import EMPTY, SOURCE_VOCABULARY, TOO_LONG, TOO_SHORT, Example, Mode, Row
from lightning_wse.data._preprocess._pretraining import document
from lightning_wse.data._preprocess._tokenizer import Tokenizer

# The processors limit a line's bytes.
_MOST_TOKENS = 2**15


class _Lines(Mode):
    needs_eos, header = False, ""
    processor: str

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        if self.length > _MOST_TOKENS:
            raise ValueError(f"processing.max_seq_length: the limit in this mode is {_MOST_TOKENS:,}.")
        self.features, self._names = {}, tokenizer.names()
        # The processor's sentinels follow the vocabulary, and so take the place of the tokenizer's.
        self._vocabulary = list(self._names)
        while re.fullmatch(r"<extra_id_\d+>", self._vocabulary[-1]):
            self._vocabulary.pop()
        special = dict.fromkeys(("<unk>", self.dataset.sos_token, "</s>", "<pad>"))
        self._vocabulary += [token for token in special if token not in self._vocabulary]

    def _line(self, ids: Sequence[int]) -> np.ndarray:
        return np.array(repr([self._names[each] for each in ids]), object)

    def rows(self, items: list[Any], rng: np.random.Generator) -> Iterator[Row]:
        return iter(items)

    def vocabularies(self) -> dict[str, list[str]]:
        return {SOURCE_VOCABULARY: self._vocabulary}

    def advice(self, folder: Path, counts: Mapping[str, int]) -> str:
        return (
            f"{self.processor} reads them, with `src_vocab_file: {folder / SOURCE_VOCABULARY}`. "
            f"The model's src_vocab_size is {len(self._vocabulary)}."
        )


class Spans(_Lines):
    """A long document takes several lines, since the processor parses a whole line for each sample."""

    keys = frozenset({"min_sequence_len", "sos_token"})
    processor = "T5DynamicDataProcessor"

    def encode(self, example: Example) -> list[Any]:
        ids = self.tokenizer.encode(document(example).text)
        if len(ids) < max(self.settings.min_sequence_len * (example.first and example.last), 1):
            raise Unusable(TOO_SHORT)
        return [{"src": self._line(ids[start : start + self.length])} for start in range(0, len(ids), self.length)]


class Translation(_Lines):
    keys = frozenset({"sos_token"})
    processor = "TransformerDynamicDataProcessor"

    def encode(self, example: Example) -> list[Any]:
        if [turn.role for turn in example.turns] != ["source", "target"]:
            raise BadRecord("for the Transformer, the read hook must give a `source` and a `target`.")
        source, target = (self.tokenizer.encode(turn.text.strip()) for turn in example.turns)
        if not source or not target:
            raise Unusable(EMPTY)
        if max(len(source), len(target)) >= self.length:
            raise Unusable(TOO_LONG)
        return [{"src": self._line(source), "tgt": self._line(target)}]
