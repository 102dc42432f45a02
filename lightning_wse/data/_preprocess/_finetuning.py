"""Examples with a prompt and an answer: fine-tuning, DPO and NLG."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lightning_wse.data._preprocess import _packing
from lightning_wse.data._preprocess._chat import Chat, Span, says_nothing, spans_of
from lightning_wse.data._preprocess._config import Config, Truncation
from lightning_wse.data._preprocess._errors import BadRecord, Unusable
from lightning_wse.data._preprocess._mode import EMPTY, Example, Mode, Row
from lightning_wse.data._preprocess._tokenizer import Tokenizer
from lightning_wse.data._preprocess._turns import Turn

NO_LOSS = "no token has loss"
_ANSWERS = ("completion", "assistant")
_OF_CHATS = ("chat_template", "strip_messages")
_CHAT_HOOKS = ("chat_read_hook", "prompt_completion_chat_read_hook", "finetuning_llava_hook")
_PAIR_HOOKS = (
    "prompt_completion_text_read_hook",
    "finetuning_image_captions_hook",
    "finetuning_llava_hook_prompt_completion",
)


class _Answered(Mode):
    """Its sequences have two more rows: the number of the turn that each token is of, and whether it is hidden."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self._chat = Chat(tokenizer, self.dataset.chat_template)

    def _tokens(self, spans: Sequence[Span], before: Sequence[int], ends: bool) -> np.ndarray:
        ids, owners = self._encode_joined([span.text for span in spans])
        body = np.vstack([ids, np.array([span[1:] for span in spans])[owners].T])
        head = np.array([(token, 0, -1, 0) for token in before]).reshape(-1, 4).T
        weight = next((span.weight for span in reversed(spans) if span.turn >= 0), 0)
        tail = np.array([(self.tokenizer.eos, weight, -1, 0)] * ends).reshape(-1, 4).T
        return np.concatenate([head, body, tail], axis=1).astype(np.int32)

    def _conversation(self, turns: Sequence[Turn], defaults: Sequence[int]) -> np.ndarray:
        turns = [turn.stripped() for turn in turns] if self.dataset.strip_messages else turns
        spans, is_ended = self._chat.spans(turns, defaults)
        return self._tokens(spans, (), ends=not is_ended)

    def _joined(self, turns: Sequence[Turn], defaults: Sequence[int], separator: str) -> np.ndarray:
        spans = []
        for number, (turn, default) in enumerate(zip(turns, defaults, strict=True)):
            spans += [Span(separator, 0)] * bool(default and number)
            spans += spans_of(turn.weighted(default), number)
        return self._tokens(spans, self.tokenizer.before, ends=True)


class Finetuning(_Answered):
    keys = frozenset(
        {"use_vsl", "min_sequence_len", "sep_token", "truncate_to_msl", "semantic_loss_weight", *_OF_CHATS}
    )

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        default = getattr(tokenizer.inner, "sep_token", None) or "<|sep|>"
        self._separator = config.given["dataset"].get("sep_token", default) or ""
        if (name := getattr(config.hook, "__name__", "")) in _CHAT_HOOKS:
            self._chat.require()
            self.keys -= {"sep_token"}
        elif name in _PAIR_HOOKS:
            self.keys -= {*_OF_CHATS}
            if getattr(tokenizer.inner, "unk_token_id", None) in tokenizer.encode(self._separator):
                raise ValueError(f"dataset.sep_token: the tokenizer cannot spell {self._separator!r}. Name another.")

    def encode(self, example: Example) -> list[Any]:
        return [self._fitted(example)[:2]]

    def _fitted(self, example: Example) -> np.ndarray:
        turns, roles = example.turns, {turn.role for turn in example.turns}
        if not turns or any(map(says_nothing, turns)):
            raise Unusable(EMPTY)
        defaults = [int(turn.role in _ANSWERS) for turn in turns]
        # What follows the last turn with loss teaches nothing.
        while turns and not any(each.weight for each in turns[-1].weighted(defaults[-1])):
            turns, defaults = turns[:-1], defaults[:-1]
        if not turns:
            raise Unusable(NO_LOSS)
        if roles <= {"prompt", "completion"}:
            tokens = self._joined(turns, defaults, self._separator)
        elif roles & {"prompt", "completion"}:
            raise BadRecord(f"the turns are {sorted(roles)}: use either prompt and completion, or a chat's roles.")
        else:
            tokens = self._conversation(turns, defaults)
        if tokens.shape[1] > self.length and self.dataset.truncate_to_msl:
            tokens = _truncated(tokens, self.length, defaults, self.dataset.truncate_to_msl)
        if not tokens[1, 1:].any():
            raise Unusable(NO_LOSS)
        self._check_length(tokens.shape[1])
        return tokens

    def groups(self, items: list[Any]) -> list[_packing.Group]:
        return _packing.into_earlier(items, self.length) if self.use_vsl else super().groups(items)


def _truncated(tokens: np.ndarray, length: int, is_answer: Sequence[int], settings: Truncation) -> np.ndarray:
    """No turn is cut below `max_turn_length`. Prompts go first, and then answers from the last one on."""
    keeps_start = (settings.prompt_truncation_mode or settings.truncation_mode) == "keep_start"
    numbers = range(len(is_answer))
    order = [*(each for each in numbers if not is_answer[each]), *(each for each in numbers[::-1] if is_answer[each])]
    for turn in order:
        own = np.flatnonzero(tokens[2] == turn)
        excess, spare = tokens.shape[1] - length, len(own) - settings.max_turn_length
        if min(excess, spare) <= 0:
            continue
        # An answer that is cut short must not teach the model to stop there.
        tokens[1, own[-1] + 1 :] *= np.cumsum(tokens[2, own[-1] + 1 :] >= 0) > 0
        if is_answer[turn] and turn == numbers[-1]:
            tokens = tokens[:, : min(max(length, own[-spare - 1] + 1), own[-1] + 1)]
        else:
            count = min(excess, spare)
            tokens = np.delete(tokens, own[-count:] if keeps_start or is_answer[turn] else own[:count], axis=1)
    return tokens


class Preferences(_Answered):
    keys = frozenset(
        {
            "min_sequence_len",
            *_OF_CHATS,
            "max_prompt_length",
            "user_role",
            "assistant_role",
            "response_delimiter",
            "semantic_loss_weight",
        }
    )

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        rows = _packing.decoder_features(use_vsl=False)
        self.features = {"features": [f"{side}_{row}" for side in ("chosen", "rejected") for row in rows]}
        unused = ("response_delimiter",) if self._chat.exists else ("user_role", "assistant_role", *_OF_CHATS)
        self.keys -= {*unused}

    def encode(self, example: Example) -> list[Any]:
        if len(example.turns) < 3 or [turn.role for turn in example.turns[-2:]] != ["chosen", "rejected"]:
            raise BadRecord("for DPO, the read hook must give the prompt's turns, then `chosen`, then `rejected`.")
        if any(map(says_nothing, example.turns)):
            raise Unusable(EMPTY)
        sides = [self._side([*example.turns[:-2], answer]) for answer in example.turns[-2:]]
        # Both answers must follow the same prompt.
        prompt = min(int((side[2] == len(example.turns) - 2).argmax()) for side in sides)
        excess = max(side.shape[1] for side in sides) - self.length
        start = max(min(excess, prompt - min(self.dataset.max_prompt_length, self.length // 2)), 0)
        lead = int(sides[0][0, 0] == getattr(self.tokenizer.inner, "bos_token_id", None))
        sides = [np.delete(side, slice(lead, lead + start), axis=1)[:2, : self.length] for side in sides]
        if not all(side[1, 1:].any() for side in sides):
            raise Unusable(NO_LOSS)
        if np.array_equal(sides[0], sides[1]):
            raise Unusable("the two answers are the same, as far as they fit")
        self._check_length(max(side.shape[1] for side in sides))
        return [sides]

    def _side(self, turns: list[Turn]) -> np.ndarray:
        defaults = [0] * (len(turns) - 1) + [1]
        if not self._chat.exists:
            if len(turns) > 2:
                self._chat.require()
            return self._joined(turns, defaults, self.dataset.response_delimiter)
        user, assistant = self.dataset.user_role, self.dataset.assistant_role
        roles = dict.fromkeys(("prompt", "user"), user) | dict.fromkeys(("assistant", "chosen", "rejected"), assistant)
        return self._conversation([turn._replace(role=roles.get(turn.role, turn.role)) for turn in turns], defaults)

    def rows(self, items: list[Any], rng: np.random.Generator) -> Iterator[Row]:
        for sides in items:
            rows = [_packing.decoder_row([side], self.length, self.tokenizer.pad, use_vsl=False) for side in sides]
            yield {"data": np.concatenate(rows)}


class Generation(Mode):
    """NLG. Token ids are taken as they are, and text is tokenized and ended with EOS."""

    keys = frozenset({"min_sequence_len"})
    takes_ids, needs_eos = True, False

    def encode(self, example: Example) -> list[Any]:
        if [turn.role for turn in example.turns] != ["context", "completion"]:
            raise BadRecord("for NLG, the read hook must give a `context` and a `completion`.")
        context, completion = (self._ids(turn, first=turn.role == "context") for turn in example.turns)
        self._check_length(len(context) + len(completion))
        return [_packing.sequence(context + completion, [0] * len(context) + [1] * len(completion))]

    def _ids(self, turn: Turn, first: bool) -> list[int]:
        tokenizer = self.tokenizer
        if not any(region.text for region in turn.regions):
            raise Unusable(EMPTY)
        if all(isinstance(region.text, list) for region in turn.regions):
            ids = [token for region in turn.regions for token in region.text]
            if tokenizer.size and max(ids) >= tokenizer.size:
                raise BadRecord(f"its {turn.role} has the id {max(ids)}, and there are {tokenizer.size} tokens.")
            return ids
        if tokenizer.inner is None or tokenizer.eos is None:
            raise BadRecord(f"its {turn.role} is text, which needs a tokenizer with an end-of-text token.")
        return [*tokenizer.before * first, *tokenizer.encode(turn.text), tokenizer.eos]
