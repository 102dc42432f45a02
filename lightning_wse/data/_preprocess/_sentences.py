"""BERT's pretraining data as CSV: pairs of sentence runs, or single runs, and masked now or in training."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_wse.data._preprocess._config import Config
from lightning_wse.data._preprocess._errors import Unusable
from lightning_wse.data._preprocess._masked import MASKING_KEYS, Masking
from lightning_wse.data._preprocess._mode import BERT_VOCABULARY, TOO_SHORT, Example, Mode, Row
from lightning_wse.data._preprocess._pretraining import document
from lightning_wse.data._preprocess._tokenizer import Tokenizer

_BLANK_LINE = r"\n[^\S\n]*\n"
_SENTENCE_END = re.compile(rf"""[.!?]["')\]\u201d\u2019]*(?=\s)|[\u3002\uff01\uff1f]|(?={_BLANK_LINE})""")
_LINE_END = re.compile(r"(?=\n)")
_MASKED_COLUMNS = ("input_ids", "attention_mask", "labels", "masked_lm_positions", "masked_lm_weights")


class Text(NamedTuple):
    ids: np.ndarray
    # Where its sentences start, with the end of the last.
    bounds: np.ndarray


class Pair(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    is_random: bool


class Sentences(Mode):
    keys = frozenset(
        {"disable_nsp", "dupe_factor", "static_masking", "multiple_docs_in_single_file"}
        | {"min_sequence_len", "short_seq_prob"}
    )
    needs_eos = False

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self._has_pairs, self.features = not self.dataset.disable_nsp, {}
        self.keys |= {"single_sentence_per_line" if self._has_pairs else "pack_sequences"}
        self._room = self.length - 2 - self._has_pairs
        if self._room < 2:
            raise ValueError(f"processing.max_seq_length: {self.length} holds only the special tokens. Raise it.")
        # The processors know special tokens by BERT's names, whatever the tokenizer calls them.
        self._names = tokenizer.names()
        special: dict[str, Any] = {}
        for role in ("cls", "sep", "pad", "unk", "mask"):
            special[role] = getattr(tokenizer.inner, f"{role}_token_id", None)
            if special[role] is None or [*special.values()].count(special[role]) > 1:
                raise ValueError(f"setup.mode: bert needs a tokenizer with a {role}_token of its own, as BERT's has.")
            self._names[special[role]] = f"[{role.upper()}]"
        self._cls, self._sep = special["cls"], special["sep"]
        self._masking = Masking(tokenizer, self.dataset) if self.dataset.static_masking else None
        if self._masking:
            self.keys |= {*MASKING_KEYS, "max_predictions_per_seq"}
            columns = [*_MASKED_COLUMNS, *("token_type_ids", "next_sentence_label") * self._has_pairs]
        else:
            columns = ["tokens", *("segment_ids", "is_random_next") * self._has_pairs]
        self.header = ",".join(columns)

    def encode(self, example: Example) -> list[Any]:
        whole = document(example).text
        parts = re.split(_BLANK_LINE, whole) if self.dataset.multiple_docs_in_single_file else [whole]
        texts = [self._text(part.strip()) for part in parts if part.strip()]
        kept = [text for text in texts if len(text.ids) >= max(self.settings.min_sequence_len, 2)]
        if not kept:
            raise Unusable(TOO_SHORT)
        example.dropped.extend([f"a document {TOO_SHORT}"] * (len(texts) - len(kept)))
        return kept

    def _text(self, text: str) -> Text:
        ends = (_LINE_END if self.dataset.single_sentence_per_line else _SENTENCE_END).finditer(text)
        cuts = itertools.pairwise([0, *(each.end() for each in ends), len(text)])
        ids, owners = self.tokenizer.encode_joined([text[start:stop] for start, stop in cuts])
        return Text(np.array(ids, np.int32), np.append(np.flatnonzero(np.diff(owners, prepend=-1)), len(ids)))

    def rows(self, items: list[Any], rng: np.random.Generator) -> Iterator[Row]:
        for _ in range(self.dataset.dupe_factor if items else 0):
            if self._has_pairs:
                for first, second, is_random in pairs(items, self._room, self.settings.short_seq_prob, rng):
                    segments = [0] * (len(first) + 2) + [1] * (len(second) + 1)
                    yield self._row([*first, self._sep, *second], rng, segments, int(is_random))
            else:
                yield from (self._row(run, rng, [], 0) for run in self._runs(items, rng))

    def _runs(self, texts: list[Text], rng: np.random.Generator) -> Iterator[np.ndarray]:
        streams = [text.ids for text in texts]
        if self.dataset.pack_sequences:
            streams = [np.concatenate([np.append(each, self._sep) for each in streams])[:-1]]
        for stream in streams:
            while len(stream):
                size = _size(self._room, self.settings.short_seq_prob, rng)
                run, stream = stream[:size], stream[size:]
                # A row has its own separator at the end, and needs none at the start.
                if len(run := run[int(run[0] == self._sep) : len(run) - int(run[-1] == self._sep)]):
                    yield run

    def _row(self, body: Sequence[int] | np.ndarray, rng: np.random.Generator, segments: list[int], label: int) -> Row:
        ids = np.array([self._cls, *body, self._sep])
        if self._masking:
            most = self.dataset.max_predictions_per_seq or math.ceil(self.length * self.dataset.mlm_fraction)
            masked, chosen = self._masking.applied(ids, rng, most)
            cells = [_padded(masked, self.length, self.tokenizer.pad), _padded(np.ones_like(ids), self.length)]
            cells += [_padded(each, most) for each in (ids[chosen], chosen, np.ones_like(chosen))]
            segments = _padded(np.array(segments), self.length)
        else:
            cells = [[self._names[each] for each in ids]]
        csv.writer(line := io.StringIO()).writerow([*cells, *(segments, label) * self._has_pairs])
        return {"csv": np.array(line.getvalue().rstrip(), object)}

    def vocabularies(self) -> dict[str, list[str]]:
        return {BERT_VOCABULARY: self._names}

    def advice(self, folder: Path, counts: Mapping[str, int]) -> str:
        if self._masking:
            return "BertCSVDataProcessor reads them."
        return f"BertCSVDynamicMaskDataProcessor reads them, with `vocab_file: {folder / BERT_VOCABULARY}`."


def pairs(texts: Sequence[Text], room: int, short: float, rng: np.random.Generator) -> Iterator[Pair]:
    """Each token is once in a first run or in a true second one. Runs end with a sentence, where there is room."""
    for number, text in enumerate(texts):
        start = 0
        while start < len(text.ids):
            size = _size(room, short, rng)
            stop = _end(text, start, size)
            inside = text.bounds[text.bounds.searchsorted(start, "right") : text.bounds.searchsorted(stop)]
            middle = int(rng.choice(inside) if len(inside) else rng.integers(start + 1, max(stop, start + 2)))
            other = None
            if middle == stop or rng.random() < 0.5:
                other = _elsewhere(texts, number, (start, stop), size - (middle - start), bool(len(inside)), rng)
            if other is not None:
                yield Pair(text.ids[start:middle], other, True)
            elif middle < stop:
                yield Pair(text.ids[start:middle], text.ids[middle:stop], False)
            start = stop if other is None else middle


def _size(room: int, short: float, rng: np.random.Generator) -> int:
    return int(rng.integers(2, room + 1)) if short and rng.random() < short else room


def _end(text: Text, start: int, size: int) -> int:
    """Of the last sentence that fits, or of the room if none does."""
    end = int(text.bounds[text.bounds.searchsorted(start + size, "right") - 1])
    return end if end > start else start + size


def _elsewhere(
    texts: Sequence[Text], own: int, span: tuple[int, int], size: int, at_sentence: bool, rng: np.random.Generator
) -> np.ndarray | None:
    """It starts with a sentence only if the true run does, which would otherwise give the answer away."""
    text = texts[(own + int(rng.integers(1, len(texts)))) % len(texts)] if len(texts) > 1 else texts[own]
    starts = text.bounds[:-1] if at_sentence else np.arange(len(text.ids))
    if len(texts) == 1:
        starts = starts[(starts + size <= span[0]) | (starts >= span[1])]
    if not len(starts):
        return None
    start = int(rng.choice(starts))
    return text.ids[start : _end(text, start, size)]


def _padded(values: np.ndarray, length: int, filler: int = 0) -> list[Any]:
    return [*values.tolist(), *[filler] * (length - len(values))]
