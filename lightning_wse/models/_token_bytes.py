"""How many bytes of text each token of a Hugging Face tokenizer stands for."""

import json
import re
from pathlib import Path
from typing import Any

_LARGEST_FILE = 256 * 2**20


def read_token_bytes(location: str, vocab_size: int) -> list[int]:
    """`location` is a `tokenizer.json` or its folder. Special tokens and unused ids stand for no text."""
    path = Path(location).expanduser()
    path = path / "tokenizer.json" if path.is_dir() else path
    if not path.is_file():
        raise ValueError(f"token_bytes: there is no file {path}. Give a tokenizer.json, or its folder.")
    if path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"token_bytes: {path} is larger than the limit of {_LARGEST_FILE >> 20} MiB.")
    try:
        lengths = _lengths(json.loads(path.read_bytes()))
        highest = max(lengths)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"token_bytes: {path} is not the tokenizer.json of a BPE or Unigram tokenizer ({error!r}). "
            "Give one, or a list with each token's length."
        ) from None
    if highest >= vocab_size:
        raise ValueError(f"token_bytes: {path} has the id {highest}, but vocab_size is {vocab_size}.")
    return [lengths.get(index, 0) for index in range(vocab_size)]


def _lengths(tokenizer: dict[str, Any]) -> dict[int, int]:
    model = tokenizer["model"]
    # These mark the ends of words, and leave the spaces between them to be guessed.
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise ValueError("its tokens do not spell out the text")
    vocabulary = model["vocab"]
    ids = vocabulary if isinstance(vocabulary, dict) else {piece: index for index, (piece, _) in enumerate(vocabulary)}
    # A byte-level tokenizer writes each byte as one character.
    byte_level = '"ByteLevel"' in json.dumps([tokenizer.get("pre_tokenizer"), tokenizer.get("decoder")])
    lengths = {int(index): len(piece) if byte_level else _piece_bytes(piece) for piece, index in ids.items()}
    for token in tokenizer.get("added_tokens") or ():
        lengths[int(token["id"])] = 0 if token["special"] else _piece_bytes(token["content"])
    return lengths


def _piece_bytes(piece: str) -> int:
    """SentencePiece writes a space as U+2581, and a byte that it has no piece for as `<0x0A>`."""
    return 1 if re.fullmatch("<0x[0-9A-F]{2}>", piece) else len(piece.replace("\u2581", " ").encode())
