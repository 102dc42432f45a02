"""Applies a chat template, and finds each turn in what it gives."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from lightning_wse._attempt import attempt
from lightning_wse.data._preprocess._errors import BadRecord
from lightning_wse.data._preprocess._tokenizer import Tokenizer
from lightning_wse.data._preprocess._turns import Region, Turn

_PLACEHOLDER = re.compile(r"\ue000(\d+)\ue001")
_CALLS = ("tool_calls", "function_call")
# The fields of a message that are part of what it says.
_SAID = (*_CALLS, "reasoning_content")
_NO_TEMPLATE = (
    "dataset.chat_template: conversations need a chat template, and the tokenizer has none. Give one, or name an "
    "instruction-tuned model's tokenizer."
)
# A turn's number, and where it starts and ends.
_Place = tuple[int, int, int]


class Span(NamedTuple):
    text: str
    weight: int
    # The number of the turn whose own text this is, or -1.
    turn: int = -1
    is_hidden: bool = False


class Chat:
    def __init__(self, tokenizer: Tokenizer, template: str | None) -> None:
        self._inner, self._template = tokenizer.inner, template
        self.exists = hasattr(self._inner, "apply_chat_template") and bool(
            template or getattr(self._inner, "chat_template", True)
        )
        added = sorted(filter(str.strip, tokenizer.added_tokens()), key=len, reverse=True)
        self._end_token = re.compile(rf"\s*(?:{'|'.join(map(re.escape, added))})" if added else "(?!)")
        if template:
            self.require()
            probe = [_blanked(Turn(role, []), 0) for role in ("user", "assistant")]
            if not _PLACEHOLDER.search(attempt("dataset.chat_template", self._render, probe)):
                raise ValueError("dataset.chat_template: it shows no message. Give the template's text, not its file.")

    def require(self) -> None:
        if not self.exists:
            raise ValueError(_NO_TEMPLATE)

    def spans(self, turns: Sequence[Turn], defaults: Sequence[int]) -> tuple[list[Span], bool]:
        """With whether a token ends the last turn. What ends a turn with loss is learned too, so that answers stop."""
        self.require()
        text = self._render(turns)
        self._check_tools(turns, text)
        regions = [turn.weighted(default) for turn, default in zip(turns, defaults, strict=True)]
        places = self._by_layout(turns, text) or self._one_by_one(turns, text)
        learned = {number for number, own in enumerate(regions) if any(each.weight for each in own)}
        if lost := learned - {number for number, *_ in places}:
            raise BadRecord(f"the chat template drops or repeats message {min(lost) + 1}, so its loss has no place.")
        spans, end, is_ended = [], 0, True
        closing = text[places[-1][2] :] if places else ""
        for (number, start, stop), limit in zip(places, [*(each[1] for each in places[1:]), len(text)], strict=False):
            own = regions[number]
            if text[start:stop] != turns[number].text:
                if len({(each.weight, each.is_hidden) for each in own}) > 1:
                    raise BadRecord(f"the chat template changes message {number + 1}, so its regions have no place.")
                own = [own[0]._replace(text=text[start:stop])]
            spans += [Span(text[end:start], 0), *spans_of(own, number)]
            end = stop
            if weight := own[-1].weight:
                token = self._end_token.match(text, stop, limit)
                end = token.end() if token else stop + len(closing) * text.startswith(closing, stop, limit)
                spans.append(Span(text[stop:end], weight))
                is_ended = bool(token or self._end_token.search(closing))
        return [*spans, Span(text[end:], 0)], is_ended

    def _check_tools(self, turns: Sequence[Turn], text: str) -> None:
        for keys in (_CALLS, ("tools",)):
            found = [key for turn in turns for key in keys if key in turn.fields]
            if found and self._render([_without(turn, keys) for turn in turns]) == text:
                raise BadRecord(f"it has {found[0]!r}, which this chat template leaves out. Use one that shows them.")

    def _by_layout(self, turns: Sequence[Turn], text: str) -> list[_Place]:
        """A turn's text may also occur in the template's own, so it is never searched for."""
        start, *layout = _PLACEHOLDER.split(self._render([*map(_blanked, turns, range(len(turns)))]))
        places, built = [], start
        for number, following in zip(map(int, layout[::2]), layout[1::2], strict=True):
            places.append((number, len(built), len(built) + len(turns[number].text)))
            built += turns[number].text + following
        return places if built == text else []

    def _one_by_one(self, turns: Sequence[Turn], text: str) -> list[_Place]:
        """For a template that edits what is said: a turn is what changes when it alone is replaced."""
        places: list[_Place] = []
        for number, turn in enumerate(turns):
            before, *rest = _PLACEHOLDER.split(self._render([*turns[:number], _blanked(turn, 0), *turns[number + 1 :]]))
            start = _shared(before, text)
            if len(rest) == 2 and start >= (places[-1][2] if places else 0):
                stop = len(text) - _shared(rest[1][::-1], text[start:][::-1])
                places.append((number, start, stop))
        return places

    def _render(self, turns: Sequence[Turn]) -> str:
        messages = [{**turn.fields, "role": turn.role, "content": turn.text} for turn in turns]
        options = {"tools": messages[0].pop("tools")} if "tools" in messages[0] else {}
        options |= {"chat_template": self._template} if self._template else {}
        try:
            return str(self._inner.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:
            raise BadRecord(f"the chat template refuses the conversation: {error!s:.200}") from None


def spans_of(regions: Sequence[Region], turn: int) -> list[Span]:
    return [Span(each.text, each.weight or 0, turn, each.is_hidden) for each in regions]


def says_nothing(turn: Turn) -> bool:
    return turn.role != "system" and not turn.text.strip() and not turn.fields.keys() & _SAID


def _shared(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _without(turn: Turn, keys: Sequence[str]) -> Turn:
    return turn._replace(fields={key: value for key, value in turn.fields.items() if key not in keys})


def _blanked(turn: Turn, number: int) -> Turn:
    return _without(turn, _SAID)._replace(regions=[Region(f"\ue000{number}\ue001")])
