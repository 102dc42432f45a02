"""What a model remembers of the Hugging Face model that it came from."""

from typing import Any, NamedTuple


class Origin(NamedTuple):
    source: str  # A hub name or an absolute path.
    config: dict[str, Any]
    generation_config: dict[str, Any] | None
    has_tokenizer: bool
