"""One face for a transformers tokenizer and for a user's class that has only `encode`."""

import hashlib
import itertools
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_wse._attempt import attempt
from lightning_wse._schema import imported
from lightning_wse.data._lists import read_vocabulary
from lightning_wse.data._preprocess import _word_cache
from lightning_wse.data._preprocess._config import Processing

_END_OF_TEXT = "<|endoftext|>"
_ONE_LINE = re.compile(r"(?![\s\ufeff])[^\r\n]+(?<!\s)")
WORD_PIECES = "berttokenizer"
FROM_FILES = {"gpt2tokenizer": ("encoder_file", "vocab_file"), "neoxtokenizer": ("encoder_file",)}


def load(settings: Processing) -> Any:
    name, custom, params = settings.huggingface_tokenizer, settings.custom_tokenizer, settings.tokenizer_params
    if name and custom:
        raise ValueError("processing: huggingface_tokenizer and custom_tokenizer are both given. Keep one.")
    if name:
        from transformers import AutoTokenizer

        what = f"processing.huggingface_tokenizer: {name} is not a tokenizer's folder, or a name that the hub serves"
        return attempt(
            what, AutoTokenizer.from_pretrained, os.path.expanduser(name), **{"trust_remote_code": False} | params
        )
    if custom and custom.lower() in FROM_FILES:
        keys = FROM_FILES[custom.lower()]
        if params.keys() != {*keys}:
            raise ValueError(f"processing.tokenizer_params: {custom} takes {' and '.join(keys)}, got {list(params)}.")
        paths = [os.path.expanduser(str(params[key])) for key in keys]
        return attempt(f"processing.tokenizer_params: cannot read {' and '.join(paths)}", _from_files, *paths)
    if custom and custom.lower() == WORD_PIECES:
        return attempt("processing.tokenizer_params", _word_pieces, **params)
    if custom:
        return attempt(
            f"processing.custom_tokenizer: {custom}", imported(custom, "processing.custom_tokenizer"), **params
        )
    return None


def _word_pieces(vocab_file: str, do_lower: bool = False) -> Any:
    from transformers import BertTokenizer

    tokens = read_vocabulary(vocab_file, "vocab_file")
    # The tokenizer would add them, and so disagree with the file.
    for missing in (each for each in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if each not in tokens):
        raise ValueError(f"{vocab_file} has no line {missing}. Name a file with one token a line.")
    return BertTokenizer({token: number for number, token in enumerate(tokens)}, do_lower_case=do_lower)


def _from_files(encoder_file: str, merges_file: str | None = None) -> Any:
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    if merges_file is None:
        backend = tokenizers.Tokenizer.from_file(encoder_file)
    else:
        backend = tokenizers.ByteLevelBPETokenizer(encoder_file, merges_file)._tokenizer
    end = _END_OF_TEXT if backend.token_to_id(_END_OF_TEXT) is not None else None
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end)


class Tokenizer:
    """``inner`` is None where the records are token ids already."""

    def __init__(self, settings: Processing) -> None:
        self.inner = inner = load(settings)
        self._backend = getattr(inner, "backend_tokenizer", None)
        self._plain = {"add_special_tokens": False} if hasattr(inner, "all_special_ids") else {}
        self._words = None
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
            self._words = _word_cache.WordCache(self._backend) if _word_cache.suits(self._backend) else None
        self.eos = _first(settings.eos_id, *(getattr(inner, name, None) for name in ("eos_token_id", "eos_id")))
        own_pad = (getattr(inner, name, None) for name in ("pad_token_id", "pad_id"))
        self.pad = _first(settings.pad_id, settings.eos_id, *own_pad, self.eos) or 0
        self.size = len(inner) if hasattr(inner, "__len__") else getattr(inner, "vocab_size", None)
        # transformers makes an empty one for a model's folder that has no tokenizer.
        if self._plain and len(inner) <= len(inner.all_special_ids) + 2:
            name = settings.huggingface_tokenizer or settings.custom_tokenizer
            raise ValueError(f"processing: {name} has no vocabulary. Name a folder with the tokenizer's files.")
        for key in ("eos_id", "pad_id"):
            if self.size and (getattr(settings, key) or 0) >= self.size:
                raise ValueError(
                    f"processing.{key}: {getattr(settings, key)} is beyond the {self.size} tokens there are."
                )
        # What the tokenizer puts around a text, such as BOS.
        self.before: list[int] = []
        self.after: list[int] = []
        if self._plain:
            whole, own = inner.encode("A"), self.encode("A")
            at = next((at for at in range(len(whole)) if whole[at : at + len(own)] == own), len(whole))
            self.before, self.after = whole[:at], whole[at + len(own) :]

    def encode(self, text: str) -> list[int]:
        """With no special token added."""
        if self._backend is None:
            return list(self.inner.encode(text, **self._plain))
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def encode_joined(self, texts: Sequence[str]) -> tuple[Any, np.ndarray]:
        """The tokens of the joined texts, and for each the number of the text in which it ends."""
        if len(texts) == 1:
            ids = self._words.encode(texts[0]) if self._words else self.encode(texts[0])
            return ids, np.zeros(len(ids), np.intp)
        if self._backend is None:
            parts = [self.encode(text) if text else [] for text in texts]
            return [*itertools.chain(*parts)], np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        encoding = self._backend.encode("".join(texts), add_special_tokens=False)
        # A token of blanks alone may have its start moved to its end.
        last = np.array([end - 1 for _, end in encoding.offsets], np.int64)
        return encoding.ids, np.searchsorted(np.cumsum([len(text) for text in texts]), last, side="right")

    def single(self, token: str, key: str) -> int:
        ids = self.encode(token)
        if len(ids) != 1 or ids[0] == getattr(self.inner, "unk_token_id", None):
            raise ValueError(f"{key}: {token!r} is not one token of this tokenizer. Name one that it has.")
        return ids[0]

    def names(self) -> list[str]:
        """Of the tokens, by id. One that cannot be a line of a file is named after its id."""
        if not hasattr(self.inner, "get_vocab"):
            raise ValueError("processing.custom_tokenizer: this mode writes tokens, so the class needs `get_vocab`.")
        known = {number: token for token, number in self.inner.get_vocab().items() if _ONE_LINE.fullmatch(token)}
        return [known.get(number, f"<token_{number}>") for number in range(max(self.size or 0, max(known) + 1))]

    def added_tokens(self) -> list[str]:
        return [token.content for token in getattr(self.inner, "added_tokens_decoder", {}).values()]

    def digest(self, settings: Processing) -> str:
        """Of its content, where that can be had."""
        content = self._backend.to_str() if self._backend else getattr(self.inner, "get_vocab", dict)()
        params = {key: each for key, each in settings.tokenizer_params.items() if key != "token"}
        named = (None if self._backend else settings.huggingface_tokenizer, params)
        others = [getattr(self.inner, name, None) for name in ("chat_template", "special_tokens_map")]
        return hashlib.sha256(repr((content, named, others, self.eos, self.pad)).encode()).hexdigest()


def _first(*ids: Any) -> int | None:
    return next((each for each in ids if isinstance(each, int)), None)
