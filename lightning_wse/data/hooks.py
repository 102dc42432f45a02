"""Model Zoo's read hooks. Each turns one record into turns, `{"type": role, "content": [{region: text}]}`."""

from collections.abc import Mapping
from typing import Any

from lightning_wse.data._preprocess._errors import BadRecord

__all__ = [
    "chat_read_hook",
    "dpo_read_hook",
    "dpr_read_hook",
    "finetuning_image_captions_hook",
    "finetuning_llava_hook",
    "finetuning_llava_hook_prompt_completion",
    "nlg_read_hook",
    "pretraining_image_captions_hook",
    "prompt_completion_chat_read_hook",
    "prompt_completion_text_read_hook",
    "text_read_hook",
    "translation_read_hook",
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


def pretraining_image_captions_hook(example: _Record, image_key: str = "image", caption_key: str = "caption") -> _Turns:
    """One document: an image or several, and then their caption."""
    images, caption = _images(example, image_key), _field(example, caption_key, "caption_key")
    return [{"type": "text", "content": [*images, {"text": caption}]}]


def finetuning_image_captions_hook(example: _Record, image_key: str = "image", caption_key: str = "caption") -> _Turns:
    """An image or several as the prompt, and their caption as the completion."""
    _field(example, image_key, "image_key", (str, bytes, list, dict))
    caption = _field(example, caption_key, "caption_key")
    return [{"type": "prompt", "content": _images(example, image_key)}, _turn("completion", caption)]


def finetuning_llava_hook(
    example: _Record,
    multi_turn_key: str = "conversations",
    image_key: str = "image",
    image_token: str = "<image>",
    phase: int = 2,
    multi_turn_role_key: str = "from",
    multi_turn_content_key: str = "value",
    system_prompt: str | None = None,
) -> _Turns:
    """A conversation in which `image_token` stands for each of the record's images in turn.

    A message's only image goes before its text. In phase 1 a message with images loses its text.
    """
    if phase not in (1, 2) or not image_token:
        raise BadRecord(f"`phase` must be 1 or 2 and `image_token` text, and they are {phase!r} and {image_token!r}.")
    messages = _field(example, multi_turn_key, "multi_turn_key", list)
    turns = _conversation(messages, multi_turn_role_key, multi_turn_content_key)
    images, asking = _images(example, image_key), [turn for turn in turns if turn["type"] == "user"]
    texts = [turn["content"][0]["text"].split(image_token) for turn in asking]
    marks = sum(len(parts) - 1 for parts in texts)
    if texts and not marks:
        texts[0] = [""] * len(images) + texts[0]
    elif marks != len(images):
        raise BadRecord(
            f"the user's messages have {image_token!r} {marks} times, and the field {image_key!r} has "
            f"{len(images)} images. `image_token` and `image_key` name them."
        )
    for turn, parts in zip(asking, texts, strict=True):
        if len(parts) == 1:
            continue
        parts = ["", " ".join(filter(None, map(str.strip, parts)))] if len(parts) == 2 else parts
        content = [{"text": parts[0]}, *(each for part in parts[1:] for each in (images.pop(0), {"text": part}))]
        turn["content"] = [each for each in content if "image" in each or (phase == 2 and each["text"])]
        if "semantic_loss_weight" in turn:
            turn["semantic_loss_weight"] *= len(turn["content"])
    has_system = any(turn["type"] == "system" for turn in turns)
    return [_turn("system", system_prompt)] * bool(system_prompt and turns and not has_system) + turns


def finetuning_llava_hook_prompt_completion(
    example: _Record,
    multi_turn_key: str = "conversations",
    image_key: str = "image",
    image_token: str = "<image>",
    phase: int = 2,
    multi_turn_role_key: str = "from",
    multi_turn_content_key: str = "value",
) -> _Turns:
    """The same conversation as prompts and completions, with no chat template."""
    turns = finetuning_llava_hook(
        example, multi_turn_key, image_key, image_token, phase, multi_turn_role_key, multi_turn_content_key
    )
    return [turn | {"type": "completion" if turn["type"] == "assistant" else "prompt"} for turn in turns]


def dpr_read_hook(
    example: _Record,
    question_key: str = "question",
    positive_key: str = "positive_ctxs",
    hard_negative_key: str = "hard_negative_ctxs",
    negative_key: str = "negative_ctxs",
    title_key: str = "title",
    text_key: str = "text",
) -> _Turns:
    """A question and its passages. A field holds one passage or a list, each text or an object with a title."""
    turns = [_turn("question", _field(example, question_key, "question_key"))]
    _field(example, positive_key, "positive_key", (str, list, dict))
    for role, key in (("positive", positive_key), ("hard_negative", hard_negative_key), ("negative", negative_key)):
        for passage in _listed(example.get(key)):
            fields = {text_key: passage} if isinstance(passage, str) else passage
            text = _field(fields, text_key, "text_key")
            turns.append({"type": role, "content": [{"title": fields.get(title_key) or ""}, {"text": text}]})
    return turns


def translation_read_hook(example: _Record, source_key: str = "source", target_key: str = "target") -> _Turns:
    """A sentence and its translation. A key such as `translation.en` names a field of a field."""
    turns = []
    for role, key in (("source", source_key), ("target", target_key)):
        *parents, last = [key] if key in example else key.split(".")
        fields = example
        for name in parents:
            fields = _field(fields, name, f"{role}_key", dict)
        turns.append(_turn(role, _field(fields, last, f"{role}_key")))
    return turns


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _images(example: _Record, key: str) -> list[dict[str, Any]]:
    return [{"image": each} for each in _listed(example.get(key))]


def _turn(role: str, text: Any) -> dict[str, Any]:
    return {"type": role, "content": [{"text": text}]}


def _field(record: Any, key: str, argument: str, kind: type | tuple[type, ...] = str) -> Any:
    if not isinstance(record, Mapping):
        raise BadRecord(f"expected an object with the field {key!r}, and found {record!r:.60}.")
    if key not in record:
        raise BadRecord(f"there is no field {key!r}, only {list(record)!r:.200}. `{argument}` names the field.")
    if not isinstance(record[key], kind):
        found = "null" if record[key] is None else f"{record[key]!r:.60}"
        wanted = "a list" if kind is list else "an object" if kind is dict else "text"
        raise BadRecord(f"the field {key!r} must be {wanted}, and is {found}.")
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
