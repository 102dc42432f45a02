"""Remembers the tokens of words, for tokenizers that provably never join a word to the space after it."""

import array
import json
import re
from typing import Any

import numpy as np

_MOST_WORDS, _LONGEST_WORD = 300_000, 40
# U+180E is a blank to some regex engines.
_SPACE_AFTER_WORD = re.compile(r" (?<=[^\s\u180e] )")
# In these patterns of Llama 3 and Qwen, as in GPT-2's, a match that holds a space starts with it or is all blanks.
_PATTERNS = [
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in ("{1,3}", "")
]


def suits(backend: Any) -> bool:
    spec = json.loads(backend.to_str())
    splitter = spec["pre_tokenizer"] or {}
    *first, last = splitter.get("pretokenizers") or [splitter]
    known = [
        step.get("pattern", {}).get("Regex") in _PATTERNS and step["behavior"] == "Isolated" and not step["invert"]
        for step in first
        if step["type"] != "Digits"
    ]
    return (
        spec["normalizer"] in (None, {"type": "NFC"})
        and (spec["model"]["type"], spec["model"].get("dropout") or None) == ("BPE", None)
        and (last.get("type"), last.get("add_prefix_space")) == ("ByteLevel", False)
        and all(known)
        and bool(known or last["use_regex"])
        and not any(each["rstrip"] or each["single_word"] or " " in each["content"] for each in spec["added_tokens"])
    )


class WordCache:
    """A lookup takes a tenth of the time that the tokenizer does."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._known: dict[str, bytes] = {}

    def encode(self, text: str) -> np.ndarray:
        first, *words = _SPACE_AFTER_WORD.split(text)
        if len(self._known) > _MOST_WORDS:
            self._known.clear()
        known = self._known
        new = [word for word in set(words) if word not in known]
        encodings = self._backend.encode_batch_fast([first, *(f" {word}" for word in new)], add_special_tokens=False)
        start, *others = (array.array("i", each.ids).tobytes() for each in encodings)
        known.update(zip(new, others, strict=True))
        ids = np.frombuffer(b"".join([start, *map(known.__getitem__, words)]), np.int32)
        for word in new:
            if len(word) > _LONGEST_WORD:
                del known[word]
        return ids
