"""Model Zoo's read hooks. Each turns one record into turns, `{"type": role, "content": [{region: text}]}`."""

from collections.abc import Mapping
from typing import Any

from lightning_wse.data._preprocess._errors import BadRecord

__all__ = [
    "chat_read_hook",
    "dpo_read_hook",
    "nlg_read_hook",
    "prompt_completion_chat_read_hook",
    "prompt_completion_text_read_hook",
    "text_read_hook",
]

_Record = Mapping[str, Any]
_Turns = list[dict[str, Any]]
# The roles of ShareGPT's files, and Gemma's.
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
# What chat templates read of a message, besides its role and content.
_FIELDS = ("tool_calls", "function_call", "tool_call_id", "name", "reasoning_content")


def text_read_hook(example: _Record, text_key: str = "text") -> _Turns:
    """One document."""
    return [_turn("text", _field(example, text_key, "text_key"))]


def prompt_completion_text_read_hook(
    example: _Record, prompt_key: str = "prompt", completion_key: str = "completion"
) -> _Turns:
    """A pair, to be joined by the separator."""
    prompt, completion = _field(example, prompt_key, "prompt_key"), _field(example, completion_key, "completion_key")
    return [_turn("prompt", prompt), _turn("completion", completion)]


def prompt_completion_chat_read_hook(
    example: _Record, prompt_key: str = "prompt", completion_key: str = "completion"
) -> _Turns:
    """A pair, as one exchange in the chat template."""
    prompt, completion = prompt_completion_text_read_hook(example, prompt_key, completion_key)
    return [prompt | {"type": "user"}, completion | {"type": "assistant"}]


def chat_read_hook(
    example: _Record,
    multi_turn_key: str = "messages",
    multi_turn_role_key: str = "role",
    multi_turn_content_key: str = "content",
) -> _Turns:
    """A conversation, with its `tools` and its calls of them."""
    messages = _field(example, multi_turn_key, "multi_turn_key", list)
    turns = _conversation(messages, multi_turn_role_key, multi_turn_content_key)
    if turns and example.get("tools"):
        turns[0]["fields"] = turns[0].get("fields", {}) | {"tools": example["tools"]}
    return turns


def dpo_read_hook(
    example: _Record,
    prompt_key: str | None = "prompt",
    chosen_key: str = "chosen",
    rejected_key: str = "rejected",
    assistant_role: str = "assistant:",
) -> _Turns:
    """A prompt and two answers. Each is text or a list of messages, of which an answer's last is the answer itself.

    With `prompt_key` None, the answers are whole dialogues, whose prompt ends with the last `assistant_role`.
    """
    chosen, rejected = (
        _field(example, key, name, (str, list))
        for key, name in ((chosen_key, "chosen_key"), (rejected_key, "rejected_key"))
    )
    sides = [
        _conversation(each) if isinstance(each, list) else [_turn("assistant", each)] for each in (chosen, rejected)
    ]
    if not all(side and side[-1]["type"] == "assistant" for side in sides):
        raise BadRecord(f"{chosen_key!r} and {rejected_key!r} must each end with the assistant's message.")
    prompt = sides[0][:-1]
    if prompt != sides[1][:-1]:
        raise BadRecord(f"{chosen_key!r} and {rejected_key!r} differ before their last message.")
    if prompt_key is None and isinstance(chosen, str) and isinstance(rejected, str):
        return _split_dialogues(chosen, rejected, assistant_role)
    # Answers that hold a user's message repeat the prompt.
    if not any(turn["type"] == "user" for turn in prompt):
        given = _field(example, prompt_key or "prompt", "prompt_key", (str, list))
        prompt = (_conversation(given) if isinstance(given, list) else [_turn("prompt", given)]) + prompt
    return [*prompt, sides[0][-1] | {"type": "chosen"}, sides[1][-1] | {"type": "rejected"}]


def nlg_read_hook(example: _Record, context_key: str = "context", completion_key: str = "completion") -> _Turns:
    """A context and its completion, each as text or as token ids."""
    keys = {"context": (context_key, "context_key"), "completion": (completion_key, "completion_key")}
    return [_turn(role, _field(example, *key, (str, list))) for role, key in keys.items()]


def _turn(role: str, text: Any) -> dict[str, Any]:
    return {"type": role, "content": [{"text": text}]}


def _field(record: Any, key: str, argument: str, kind: type | tuple[type, ...] = str) -> Any:
    if not isinstance(record, Mapping):
        raise BadRecord(f"expected an object with the field {key!r}, and found {record!r:.60}.")
    if key not in record:
        raise BadRecord(f"there is no field {key!r}, only {list(record)!r:.200}. `{argument}` names the field.")
    if not isinstance(record[key], kind):
        found = "null" if record[key] is None else f"{record[key]!r:.60}"
        raise BadRecord(f"the field {key!r} must be {'a list' if kind is list else 'text'}, and is {found}.")
    return record[key]


def _conversation(messages: list[Any], role_key: str = "role", content_key: str = "content") -> _Turns:
    turns = []
    for message in messages:
        role = _field(message, role_key, "multi_turn_role_key").lower()
        fields = {key: message[key] for key in _FIELDS if message.get(key)}
        only_calls = message.get(content_key) is None and fields.keys() & {"tool_calls", "function_call"}
        text = "" if only_calls else _field(message, content_key, "multi_turn_content_key")
        turn = _turn(_ROLES.get(role, role), text) | ({"fields": fields} if fields else {})
        turns.append(turn | ({} if message.get("weight") is None else {"semantic_loss_weight": [message["weight"]]}))
    return turns


def _split_dialogues(chosen: str, rejected: str, marker: str) -> _Turns:
    starts = range(len(chosen) - len(marker), -1, -1)
    ends = (at + len(marker) for at in starts if chosen[at : at + len(marker)].lower() == marker.lower())
    end = next((at for at in ends if rejected.startswith(chosen[:at])), None)
    if end is None:
        raise BadRecord(f"the two dialogues share no start that ends with {marker!r}. `assistant_role` names it.")
    return [_turn("prompt", chosen[:end]), _turn("chosen", chosen[end:]), _turn("rejected", rejected[end:])]
