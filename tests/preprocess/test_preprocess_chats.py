"""Templates and conversations as they occur in the wild."""

import itertools

import pytest
from raw_files import preprocess, refusal, write

pytestmark = pytest.mark.usefixtures("tokenizer")
EACH = "{{% for m in messages %}}<start>{{{{ m.role }}}}\n{}<end>\n{{% endfor %}}"
CALL = [{"function": {"name": "look"}}]
TOOLS = "{{ tools or '' }}" + EACH.format(
    "{{ m.content }}{% for c in m.tool_calls %}[{{ c.function.name }}]{% endfor %}"
)
# It shows the reasoning of the last turn only.
THINKING = EACH.format("{{ m.content if loop.last else m.content.split('</think>')[-1] }}")


def chat(*contents, **fields):
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": next(roles)} | (each if isinstance(each, dict) else {"content": each}) for each in contents]
    return {"messages": messages, **fields}


def runs(tokenizer, row):
    """The stretches of text that have loss."""
    groups = itertools.groupby(zip(row[2], row[1], strict=True), lambda pair: pair[1] > 0)
    return [tokenizer.decode([label for label, _ in group]) for has_loss, group in groups if has_loss]


@pytest.mark.parametrize(
    ("template", "record", "expected"),
    [
        (TOOLS, chat("why", {"content": None, "tool_calls": CALL}, tools=[{"name": "look"}]), ["[look]<end>"]),
        (
            TOOLS,
            chat("why", {"content": "no", "weight": 0}, "why", {"role": "model", "content": "sea"}, "so"),
            ["sea<end>"],
        ),
        (
            EACH.format("{{ m.content | replace('/quiet', '') }}"),
            chat("why/quiet", "a", "so", "d"),
            ["a<end>", "d<end>"],
        ),
        (
            THINKING,
            chat("why", "<think>hm</think>a", "so", "<think>oh</think>b"),
            ["a<end>", "<think>oh</think>b<end>"],
        ),
        (
            "{% for m in messages %}{{ m.role }}\n{{ m.content }}[x]\n{% endfor %}",
            chat("why", "a", "so", "b"),
            ["a[x]\n", "b[x]\n<eos>"],
        ),
    ],
    ids=["tools", "weights", "edited", "reasoning", "plain ends"],
)
def test_loss_lies_on_what_the_assistant_says(tokenizer, template, record, expected):
    [row] = preprocess(write([record]), "--read_hook", "chat", f"--chat_template={template}", length=128)
    assert runs(tokenizer, row) == expected
    assert ("'look'" in tokenizer.decode(row[0])) == ("tools" in record)


def test_indentation_is_kept_on_request(tokenizer):
    [row] = preprocess(write([chat("why", "  a = 1\n")]), "--read_hook", "chat", "--strip_messages=false", length=64)
    assert runs(tokenizer, row)[0].endswith("  a = 1\n<end>")


def test_an_answer_that_is_cut_does_not_teach_stopping(tokenizer):
    record = chat("why", "salt " * 90, "so", "the sea")
    [row] = preprocess(write([record]), "--read_hook", "chat", "--truncate_to_msl.max_turn_length=8", length=96)
    assert [each.endswith("<end>") for each in runs(tokenizer, row)] == [False, True]


def test_sharegpt_fields_are_flags(tokenizer):
    record = {"talk": [{"from": "human", "value": "why"}, {"from": "gpt", "value": "sea"}]}
    keys = ["--multi_turn_key", "talk", "--multi_turn_role_key", "from", "--multi_turn_content_key=value"]
    assert runs(tokenizer, preprocess(write([record]), *keys, "--shuffle=false", length=64)[0]) == ["sea<end>"]


def test_a_preference_keeps_its_prompt_before_answers_of_several_messages(tokenizer):
    start = [{"role": "assistant", "content": "wait"}, {"role": "tool", "content": "3"}]
    sides = {key: [*start, {"role": "assistant", "content": key}] for key in ("chosen", "rejected")}
    [row] = preprocess(write([sides | {"prompt": chat("the reef")["messages"]}]), "--mode", "dpo", length=96)
    assert "the reef" in tokenizer.decode(row[0])


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        (chat("why", {"content": "so", "tool_calls": CALL}), [], "'tool_calls', which this chat template leaves out"),
        (chat("why", "so"), ["--chat_template=mine.jinja"], "not its file"),
        (chat("why", "so"), ["--truncate_to_msl={}"], "max_turn_length must be an integer of at least 1"),
    ],
)
def test_what_would_be_lost_is_refused(capsys, record, options, expected):
    assert expected in refusal(capsys, write([record]), "--read_hook", "chat", *options)
