"""The tokenizer of an evaluation."""

import os
from typing import Any

from lightning_wse._attempt import attempt
from lightning_wse.evals._subject import Subject

BYTES = "bytes"


class _Bytes:
    """UTF-8, one token for each byte."""

    eos_token_id, bos_token_id, bos_token, chat_template, name_or_path = 0, None, None, None, BYTES

    def __len__(self) -> int:
        return 256

    def encode(self, text: str, **_: Any) -> list[int]:
        return list(text.encode())

    def decode(self, ids: list[int], **_: Any) -> str:
        return bytes(each for each in ids if each < 256).decode(errors="replace")


class Tokens:
    def __init__(self, subject: Subject, given: Any, file: str | None, eos_id: int | None) -> None:
        if given is None and file is None and (given := subject.source) is None:
            raise ValueError("tokenizer: the model has none of its own. Name one, or a tokenizer_file_path.")
        self.inner = inner = _loaded(given, file)
        self.eos: int = inner.eos_token_id if eos_id is None else eos_id
        if self.eos is None or not 0 <= self.eos < len(inner):
            raise ValueError(f"eos_id: it is {self.eos}. Give the id of the tokenizer's end-of-text token.")
        # A table may have spare rows, but one of twice the size was made for another tokenizer.
        if not len(inner) <= subject.vocab_size < 2 * len(inner):
            raise ValueError(
                f"tokenizer: {file or inner.name_or_path} has {len(inner):,} tokens, and the model's vocabulary "
                f"{subject.vocab_size:,}. Name the tokenizer that the model is trained with."
            )
        self.prefix: int = self.eos if inner.bos_token_id is None else inner.bos_token_id

    def encode(self, text: str, add_special_tokens: bool | None = None) -> list[int]:
        """As lm-eval does: a text that starts with BOS, as a chat template's may, gets no second one."""
        if add_special_tokens is None:
            add_special_tokens = not (self.inner.bos_token and text.startswith(self.inner.bos_token))
        return list(self.inner.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def decode(self, ids: list[int]) -> str:
        return str(self.inner.decode(ids, skip_special_tokens=True))


def _loaded(given: Any, file: str | None) -> Any:
    if given == BYTES:
        return _Bytes()
    if not (file or isinstance(given, str | os.PathLike)):
        if not hasattr(given, "eos_token_id"):
            raise ValueError(f"tokenizer: expected a name, a folder or one of transformers', got {given!r:.60}.")
        return given
    try:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast
    except ModuleNotFoundError:
        raise ValueError("tokenizer: loading one needs transformers. Run: pip install 'lightning-wse[hf]'") from None
    if file:
        return attempt(f"tokenizer_file_path: cannot read {file}", PreTrainedTokenizerFast, tokenizer_file=file)
    return attempt(f"tokenizer: cannot load {given}", AutoTokenizer.from_pretrained, given, trust_remote_code=False)
