"""A vocabulary in BERT's style or in ESM's, and text split by it."""

import functools
import os
import warnings
from collections.abc import Iterable
from typing import Any

from lightning_wse.data._lists import read_vocabulary

_ESM_NAMES = {"[CLS]": "<cls>", "[SEP]": "<eos>", "[PAD]": "<pad>", "[UNK]": "<unk>", "[MASK]": "<mask>"}


class Vocabulary:
    """``size`` is the model's `vocab_size`, if that is known."""

    def __init__(self, path: str | os.PathLike, do_lower: bool, size: int | None, unknown: str = "[UNK]") -> None:
        self.tokens = [token.strip() or token for token in read_vocabulary(path, "vocab_file")]
        if size is not None and len(self.tokens) > size:
            raise ValueError(
                f"vocab_file: {path} has {len(self.tokens):,} tokens, but vocab_size is {size:,}. "
                "Raise that, or name the model's own vocabulary."
            )
        self._path, self._do_lower = path, do_lower
        self._exact = {token: number for number, token in enumerate(self.tokens)}
        self._ids = {token.lower(): number for token, number in self._exact.items() if do_lower} | self._exact
        self._unknown = self.special(unknown)
        words = (token for token in self.tokens if token.isascii() and not token.startswith("["))
        self._lacks_capitals = not do_lower and all(token == token.lower() for token in words)

    def find(self, name: str) -> int | None:
        """BERT's name of a special token also finds ESM's."""
        return self._ids.get(name, self._ids.get(_ESM_NAMES.get(name, name)))

    def special(self, name: str) -> int:
        if (found := self.find(name)) is None:
            raise ValueError(f"vocab_file: {self._path} has no line {name}. Name a file with one token a line.")
        return found

    def ids(self, tokens: Iterable[str]) -> list[int]:
        return [self._ids.get(token.lower() if self._do_lower else token, self._unknown) for token in tokens]

    def encode(self, text: str) -> list[int]:
        """Word pieces or, with ESM's vocabulary, a token for each letter."""
        return self.ids("".join(text.upper().split())) if "<cls>" in self._exact else self.pieces(text).ids

    def pieces(self, text: str) -> Any:
        """With `ids`, and `offsets` in the text."""
        if self._lacks_capitals and text != text.lower():
            self._lacks_capitals = False
            warnings.warn(
                f"vocab_file: {self._path} has no capitals, so words with one become {self.tokens[self._unknown]}. "
                "Set do_lower to true.",
                stacklevel=2,
            )
        return self._splitter.encode(text)

    @functools.cached_property
    def _splitter(self) -> Any:
        try:
            import tokenizers
        except ModuleNotFoundError:
            advice = "Install the extra that has it: pip install 'lightning-wse[hf]'"
            raise ValueError(f"Splitting text into word pieces needs the package tokenizers. {advice}") from None
        splitter = tokenizers.Tokenizer(tokenizers.models.WordPiece(self._exact, unk_token=self.tokens[self._unknown]))
        splitter.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=self._do_lower)
        splitter.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        return splitter
