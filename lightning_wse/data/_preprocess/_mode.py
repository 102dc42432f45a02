"""What every way of making samples has in common."""

import collections
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lightning_wse.data._preprocess import _packing
from lightning_wse.data._preprocess._config import Config
from lightning_wse.data._preprocess._errors import Unusable
from lightning_wse.data._preprocess._tokenizer import Tokenizer
from lightning_wse.data._preprocess._turns import Region, Turn

# One sample, by the name of its dataset in the file, or by its text file's suffix. Text is in arrays of objects.
Row = dict[str, np.ndarray]
EMPTY, TOO_SHORT, TOO_LONG = "empty", "shorter than min_sequence_len", "longer than max_seq_length"
# Not `.txt`, which would be taken for raw text.
VOCABULARIES = BERT_VOCABULARY, SOURCE_VOCABULARY = "bert.vocab", "src.vocab"


class Example(NamedTuple):
    turns: list[Turn]
    # What the read hook gave, before any repair.
    returned: Any
    first: bool
    last: bool
    rng: np.random.Generator
    # The reasons for which parts of it were left out.
    dropped: list[str]


class Mode:
    """Records become items in any process, `join` sees the items in order, and rows are again made in any process."""

    # The settings that it reads, beyond those that all modes do.
    keys: Set[str] = frozenset()
    takes_ids: ClassVar[bool] = False
    takes_images: ClassVar[bool] = False
    needs_eos: ClassVar[bool] = True
    # For a mode that writes a line of text for each sample, what its files start with.
    header: str | None = None

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        if tokenizer.inner is None and not self.takes_ids:
            raise ValueError("processing.huggingface_tokenizer: name a tokenizer, here or with --tokenizer.")
        if tokenizer.eos is None and self.needs_eos:
            raise ValueError("processing.eos_id: the tokenizer has no end-of-text token. Give the id of one.")
        self.tokenizer, self.settings, self.dataset = tokenizer, config.processing, config.dataset
        self.length = config.processing.max_seq_length
        self.use_vsl = self.dataset.use_vsl and "use_vsl" in self.keys
        self.features: dict[str, list[str]] = {"features": _packing.decoder_features(self.use_vsl)}

    def encode(self, example: Example) -> list[Any]:
        raise NotImplementedError

    def join(
        self, items: list[Any], rest: list[list[int]], rng: np.random.Generator, *, last: bool
    ) -> tuple[list[Any], list[list[int]], str | None]:
        """The items of one block, what it leaves to the next, and the reason if that is dropped instead."""
        return items, rest, None

    def rows(self, items: list[Any], rng: np.random.Generator) -> Iterator[Row]:
        for group in self.groups(items):
            yield {"data": _packing.decoder_row(group, self.length, self.tokenizer.pad, self.use_vsl)}

    def count(self, row: Row, counts: collections.Counter[str]) -> None:
        for ids, mask in self.masks(row):
            counts["num_tokens"] += len(ids)
            counts["non_pad_tokens"] += int(np.count_nonzero(ids != self.tokenizer.pad))
            counts["loss_valid_tokens"] += self.with_loss(row, mask)

    def masks(self, row: Row) -> Iterator[np.ndarray]:
        """Each with the ids that it is for."""
        for at, name in enumerate(self.features.get("features", []) if "data" in row else ()):
            if name.endswith("attention_mask"):
                yield row["data"][at - 1 : at + 1]

    def is_text(self, name: str) -> bool:
        return self.header is not None or (self.takes_images and name == "img_path")

    def vocabularies(self) -> dict[str, list[str]]:
        """By the names of their files."""
        return {}

    def advice(self, folder: Path, counts: Mapping[str, int]) -> str:
        """What a recipe must say to read the result."""
        return ""

    def with_loss(self, row: Row, mask: np.ndarray) -> int:
        return int(np.count_nonzero(mask))

    def groups(self, items: list[Any]) -> list[_packing.Group]:
        return [[item] for item in items]

    def _ends(self, example: Example) -> tuple[list[int], list[int]]:
        """The tokens before and after a document, or a part of one."""
        tokenizer = self.tokenizer
        after = tokenizer.after if tokenizer.eos in tokenizer.after else [*tokenizer.after, tokenizer.eos or 0]
        return tokenizer.before * example.first, after * example.last

    def _encode_joined(self, texts: Sequence[str]) -> tuple[Any, np.ndarray]:
        return self.tokenizer.encode_joined(texts)

    def _weighted(self, regions: list[Region]) -> np.ndarray:
        ids, owners = self.tokenizer.encode_joined([region.text for region in regions])
        return _packing.sequence(ids, np.array([region.weight for region in regions])[owners])

    def _check_length(self, tokens: int) -> None:
        if tokens > self.length:
            raise Unusable(TOO_LONG)
        if tokens < max(self.settings.min_sequence_len, 2):
            raise Unusable(TOO_SHORT)
