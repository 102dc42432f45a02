"""Questions with their passages, for DPR."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_wse.data._preprocess._config import Config
from lightning_wse.data._preprocess._errors import BadRecord, Unusable
from lightning_wse.data._preprocess._mode import EMPTY, Example, Mode, Row
from lightning_wse.data._preprocess._tokenizer import Tokenizer
from lightning_wse.data._preprocess._turns import Turn

_ROWS = ("input_ids", "attention_mask", "token_type_ids")
_ROLES = ("question", "positive", "hard_negative", "negative")


class Retrieval(Mode):
    """The first positive passage, and then the first hard negatives. Other negatives make up their number."""

    keys = frozenset({"num_hard_negatives"})
    needs_eos = False

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        if not hasattr(tokenizer.inner, "num_special_tokens_to_add"):
            raise ValueError(
                "processing.custom_tokenizer: DPR needs a transformers tokenizer, which can join two texts."
            )
        if self.length < tokenizer.inner.num_special_tokens_to_add(pair=True) + 2:
            raise ValueError(f"processing.max_seq_length: {self.length} holds only the special tokens. Raise it.")
        self.features = {
            "data_0_features": [f"questions_{row}" for row in _ROWS],
            "data_1_features": [f"ctx_{row}" for row in _ROWS],
        }

    def encode(self, example: Example) -> list[Any]:
        roles = [turn.role for turn in example.turns]
        if roles.count("question") != 1 or {*roles} - {*_ROLES}:
            raise BadRecord(f"for DPR, the read hook must give one question and turns of {', '.join(_ROLES[1:])}.")
        question, positives, hard, others = (
            [turn for turn in example.turns if turn.role == role and turn.text.strip()] for role in _ROLES
        )
        if not question:
            raise Unusable(EMPTY)
        if not positives:
            raise Unusable("no positive passage")
        answers = {turn.text for turn in positives}
        negatives = [turn for turn in hard + others if turn.text not in answers][: self.dataset.num_hard_negatives]
        if len(negatives) < self.dataset.num_hard_negatives:
            raise Unusable("fewer negative passages than num_hard_negatives")
        passages = [self._rows(turn) for turn in (positives[0], *negatives)]
        return [{"data_0": self._rows(question[0]), "data_1": np.stack(passages, axis=1)}]

    def _rows(self, turn: Turn) -> np.ndarray:
        """A title and its text are a pair to the tokenizer, which cuts the longer one to fit."""
        title = "".join(each.text for each in turn.regions if each.name == "title").strip()
        text = "".join(each.text for each in turn.regions if each.name != "title").strip()
        made = self.tokenizer.inner(
            *filter(None, (title, text)), truncation=True, max_length=self.length, return_token_type_ids=True
        )
        rows, used = np.zeros((3, self.length), np.int32), len(made["input_ids"])
        rows[0, used:], rows[1, :used] = self.tokenizer.pad, 1
        rows[0, :used], rows[2, :used] = made["input_ids"], made["token_type_ids"]
        return rows

    def rows(self, items: list[Any], rng: np.random.Generator) -> Iterator[Row]:
        return iter(items)
