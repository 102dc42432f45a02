"""Applies a chat template, and finds each turn in what it gives."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from lightning_wse.data._preprocess._errors import BadRecord, attempt
from lightning_wse.data._preprocess._tokenizer import Tokenizer
from lightning_wse.data._preprocess._turns import Turn

_PLACEHOLDER = re.compile(r"\ue000(\d+)\ue001")
_NO_TEMPLATE = (
    "dataset.chat_template: conversations need a chat template, and the tokenizer has none. Give one, or name an "
    "instruction-tuned model's tokenizer."
)


class Span(NamedTuple):
    text: str
    weight: int
    # The number of the turn whose own text this is, or -1.
    turn: int = -1


class Chat:
    def __init__(self, tokenizer: Tokenizer, template: str | None) -> None:
        self._inner, self._template = tokenizer.inner, template
        self.exists = hasattr(self._inner, "apply_chat_template") and bool(
            template or getattr(self._inner, "chat_template", True)
        )
        specials = sorted(tokenizer.special_tokens().values(), key=len, reverse=True)
        self._turn_end = re.compile(rf"\s*(?:{'|'.join(map(re.escape, specials))})" if specials else "(?!)")
        if template:
            self.require()
            messages = [{"role": role, "content": "A"} for role in ("user", "assistant")]
            attempt(
                "dataset.chat_template",
                self._inner.apply_chat_template,
                messages,
                chat_template=template,
                tokenize=False,
            )

    def require(self) -> None:
        if not self.exists:
            raise ValueError(_NO_TEMPLATE)

    def spans(self, turns: Sequence[Turn], defaults: Sequence[int]) -> tuple[list[Span], bool]:
        """With whether the template ends the last turn that has loss. That end is learned too, so that answers stop."""
        self.require()
        text = self._render(turns, [turn.text for turn in turns])
        # A turn's text may also occur in the template's own, so the layout is taken from placeholders.
        layout = _PLACEHOLDER.split(self._render(turns, [f"\ue000{number}\ue001" for number in range(len(turns))]))
        start, found = layout[0], list(zip(map(int, layout[1::2]), layout[2::2], strict=True))
        if start + "".join(turns[number].text + following for number, following in found) != text:
            start, found = _searched(text, turns)
        spans, is_ended = [Span(start, 0)], True
        for number, following in found:
            spans += [Span(each.text, each.weight or 0, number) for each in turns[number].weighted(defaults[number])]
            weight = spans[-1].weight if turns[number].regions else 0
            end = self._turn_end.match(following) if weight else None
            is_ended = bool(end) if weight else is_ended
            spans += [Span(end[0], weight), Span(following[end.end() :], 0)] if end else [Span(following, 0)]
        if lost := {number for number, default in enumerate(defaults) if default} - dict(found).keys():
            raise BadRecord(f"the chat template changes or drops message {min(lost) + 1}, so its loss has no place.")
        return spans, is_ended

    def _render(self, turns: Sequence[Turn], texts: Sequence[str]) -> str:
        messages = [{"role": turn.role, "content": text} for turn, text in zip(turns, texts, strict=True)]
        options = {"chat_template": self._template} if self._template else {}
        try:
            return str(self._inner.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:
            raise BadRecord(f"the chat template refuses the conversation: {error!s:.200}") from None


def _searched(text: str, turns: Sequence[Turn]) -> tuple[str, list[tuple[int, str]]]:
    """For a template whose layout depends on what is said. From the end, since its own prose comes first."""
    found: list[tuple[int, str]] = []
    for number, turn in reversed(list(enumerate(turns))):
        if (start := text.rfind(turn.text)) >= 0:
            found.insert(0, (number, text[start + len(turn.text) :]))
            text = text[:start]
    return text, found
