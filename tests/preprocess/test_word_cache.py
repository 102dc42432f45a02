"""Remembered words give exactly the tokenizer's own tokens."""

import functools

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import pre_tokenizers as pre

from lightning_wse.data._preprocess import _word_cache

PARTS = [
    "a",
    "the",
    "'s",
    "'",
    ".",
    "!?",
    "12345",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\xa0",
    "\x1c",
    "\x85",
    "\u0301",
    "雪",
    "<eos>",
    "<m>",
]
BYTES = pre.ByteLevel(add_prefix_space=False)
SPLITTERS = {
    "gpt2": BYTES,
    "smollm": pre.Sequence([pre.Digits(individual_digits=True), BYTES]),
    **{
        name: pre.Sequence(
            [pre.Split(tokenizers.Regex(pattern), "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)]
        )
        for name, pattern in zip(("llama3", "qwen"), _word_cache._PATTERNS, strict=True)
    },
}


@functools.cache
def trained(name):
    """On every run of three parts, with no splitting, so that any difference in the splits shows."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=3000, initial_alphabet=BYTES.alphabet(), show_progress=False)
    backend.train_from_iterator([a + b + c for a in PARTS for b in PARTS for c in PARTS], trainer)
    backend.pre_tokenizer, backend.normalizer = SPLITTERS[name], tokenizers.normalizers.NFC()
    backend.add_special_tokens(["<eos>", tokenizers.AddedToken("<m>", lstrip=True)])
    assert _word_cache.suits(backend)
    return backend, _word_cache.WordCache(backend)


@pytest.mark.parametrize("name", SPLITTERS)
@settings(max_examples=300)
@given(parts=st.lists(st.sampled_from([*PARTS, *[" "] * 6, "x" * 50]) | st.text(max_size=2)))
def test_the_tokens_are_the_same(name, parts):
    backend, cache = trained(name)
    assert cache.encode("".join(parts)).tolist() == backend.encode("".join(parts)).ids


@pytest.mark.parametrize(
    "change",
    [
        lambda backend: setattr(backend, "pre_tokenizer", pre.Metaspace()),
        lambda backend: setattr(backend, "pre_tokenizer", None),
        lambda backend: setattr(backend, "pre_tokenizer", pre.ByteLevel(add_prefix_space=False, use_regex=False)),
        lambda backend: setattr(backend, "pre_tokenizer", pre.Sequence([pre.Whitespace(), BYTES])),
        lambda backend: setattr(backend, "normalizer", tokenizers.normalizers.Strip()),
        lambda backend: backend.add_tokens(["new york"]),
        lambda backend: backend.add_tokens([tokenizers.AddedToken("<r>", rstrip=True)]),
    ],
)
def test_other_tokenizers_are_left_alone(change):
    backend = tokenizers.Tokenizer.from_str(trained("gpt2")[0].to_str())
    change(backend)
    assert not _word_cache.suits(backend)
