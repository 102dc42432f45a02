"""Each mode's rows, against the tokenizer used directly."""

import re
from pathlib import Path

import numpy as np
import pytest
from raw_files import (
    BOS,
    EOS,
    WORDS,
    counts,
    learned,
    preprocess,
    refusal,
    stored,
    texts,
    whole,
    write,
)

from lightning_wse.cli import main

pytestmark = pytest.mark.usefixtures("tokenizer")
PAIR = ["--mode", "finetuning", "--min_sequence_len=0"]


def chat(*contents):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": each} for at, each in enumerate(contents)]}


@pytest.mark.parametrize(
    "options", [[], ["--short_seq_prob=0.5"], ["--pack_sequences=false", "--min_sequence_len=0"]], ids=str
)
def test_every_token_is_learned_once(tokenizer, options):
    documents = texts(100)
    rows = preprocess(write(documents), "--read_chunk_size=1", *options)
    expected = [token for each in documents for token in [*tokenizer.encode(each), EOS]]
    assert learned(rows) == ([each for each in expected if each != BOS] if len(options) == 2 else expected[1:])
    assert ((rows[:, 0, 1:] == rows[:, 2, :-1]) | (rows[:, 1, 1:] == 0)).all()
    assert (rows[:-1, 1].all(1).mean() < 0.7) == bool(options)


def test_packed_documents_are_marked(tokenizer):
    documents = texts(40, longest=20)
    rows = preprocess(write(documents), "--use_vsl", length=96)
    found = []
    for ids, _, _, span, position in rows:
        for start in np.flatnonzero(ids == BOS):
            own = slice(start, start + span[start] + 1)
            assert position[own].tolist() == span[own].tolist()[::-1] == [*range(span[start] + 1)]
            found.append(tokenizer.decode(ids[own], skip_special_tokens=True))
    assert sorted(found) == sorted(documents)
    assert len(rows) < 20


def test_what_is_left_out_is_listed(capsys):
    preprocess(
        write([*texts(1, longest=12), "", "sea", "salt " * 90]), "--pack_sequences=false", "--fold_long_doc=false"
    )
    assert Path("out/skipped.log").read_text().splitlines() == [
        "raw.jsonl, line 2: empty",
        "raw.jsonl, line 3: shorter than min_sequence_len",
        "raw.jsonl, line 4: longer than max_seq_length",
    ]
    assert "longer than max_seq_length (1)" in capsys.readouterr().err
    assert (counts()["successful_files"], counts()["discarded_files"], counts()["total_raw_docs"]) == (1, 2, 4)


@pytest.mark.parametrize("spm", [0, 1])
def test_infilling_can_be_undone(tokenizer, spm):
    documents = texts(30, longest=150)
    options = ["--fim_rate=0.7", f"--spm_rate={spm}", "--pack_sequences=false", "--min_sequence_len=0"]
    rows = [tokenizer.decode(whole(row)[1:]) for row in preprocess(write(documents), *options, length=64)]
    pattern = re.compile("<fim_prefix>(.*)<fim_suffix>(.*)<fim_middle>(.*)<eos>")
    assert "".join(pattern.sub(r"\1\3\2", each).removesuffix("<eos>") for each in rows) == "".join(documents)
    rearranged = [match for match in map(pattern.fullmatch, rows) if match]
    assert 0.5 < len(rearranged) / len(rows) < 0.9
    assert any(match[1] for match in rearranged) != spm


@pytest.mark.parametrize("options", [[], ["--mlm_with_gather=true", "--use_vsl"]], ids=str)
def test_masking_can_be_undone(tokenizer, options):
    documents = texts(200)
    rows = preprocess(write(documents), "--training_objective=mlm", *options, length=128)
    restored, shown = rows[:, 0].copy(), []
    for ids, labels in zip(restored, stored(name="labels"), strict=True):
        at = labels[1][labels[2] > 0] if options else np.flatnonzero(labels[0] != -100)
        truth = labels[0][: len(at)] if options else labels[0][at]
        shown += zip(ids[at].tolist(), truth.tolist(), strict=True)
        ids[at] = truth
    assert sorted(tokenizer.decode(restored[rows[:, 1] > 0]).split("<bos>")[1:]) == sorted(documents)
    assert len(shown) / rows[:, 1].sum() == pytest.approx(0.15, abs=0.01)
    assert np.mean([given == tokenizer.mask_token_id for given, _ in shown]) == pytest.approx(0.8, abs=0.04)
    assert np.mean([given == truth for given, truth in shown]) == pytest.approx(0.1, abs=0.03)


def test_a_token_that_spans_the_end_of_the_prompt_has_loss(tokenizer):
    [row] = preprocess(write([{"prompt": "the ", "completion": "keeper"}]), *PAIR, "--sep_token=null")
    assert whole(row) == [*tokenizer.encode("the keeper"), EOS]
    assert tokenizer.decode(learned(row)) == " keeper<eos>"


@pytest.mark.parametrize("answers", [("assistant", "Be"), ("雪 ☃", "<b>a</b>"), ("the sea", "the sea")])
def test_a_chat_has_loss_on_the_answers_and_their_ends(tokenizer, answers):
    record = chat("the sea", answers[0], "Be", answers[1])
    [row] = preprocess(write([record]), "--read_hook", "chat", length=128)
    expected = tokenizer.apply_chat_template(record["messages"], return_dict=False)
    assert [row[0, 0], *row[2, : len(expected) - 1]] == expected
    assert tokenizer.decode(learned(row)) == "<end>".join([*answers, ""])


@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}",
            "user: why assistant: sea <eos>",
            " sea <eos>",
        ),
        (
            "{% for m in messages %}[{{ m.content | length }}]{{ m.content }} <eos>{% endfor %}",
            "[3]why <eos>[3]sea <eos>",
            "sea <eos>",
        ),
    ],
)
def test_a_template_of_the_users(tokenizer, template, text, expected):
    options = ["--read_hook", "prompt_completion_chat", f"--chat_template={template}", *PAIR]
    [row] = preprocess(write([{"prompt": "why", "completion": "sea"}]), *options, length=64)
    assert (tokenizer.decode(whole(row)), tokenizer.decode(learned(row))) == (text, expected)


@pytest.mark.parametrize(("mode", "kept", "lost"), [("keep_start", "green", "reef"), ("keep_end", "reef", "green")])
def test_a_long_chat_is_cut_inside_its_turns(tokenizer, mode, kept, lost):
    record = chat("a green " + "salt " * 90 + "reef", "the sea")
    options = ["--read_hook", "chat", f"--truncate_to_msl={{max_turn_length: 4, truncation_mode: {mode}}}"]
    [row] = preprocess(write([record]), *options, length=64)
    text = tokenizer.decode(whole(row))
    assert (kept in text, lost in text) == (True, False)
    assert text.endswith("<end>\n<start>assistant\nthe sea<end>")


def test_semantic_regions(tokenizer):
    options = [*PAIR, "--read_hook", "own:regions", "--sep_token=null", "--semantic_drop_mask={note: true}"]
    [row] = preprocess(write([{"passage": "a lamp"}]), *options, "--semantic_loss_weight={answer: 3, source: 0}")
    assert tokenizer.decode(row[2][row[1] == 3]) == " the sea"
    assert "draft" not in tokenizer.decode(row[0])
    [row] = preprocess("raw.jsonl", *options, "--read_hook_kwargs={weights: [0, 2]}", out="own")
    assert tokenizer.decode(row[2][row[1] == 2]) == tokenizer.decode(learned(row)) == " book<eos>"


def test_a_role_stands_for_its_regions_and_an_unknown_name_is_pointed_out(tokenizer, capsys):
    options = [*PAIR, "--sep_token=null", "--semantic_loss_weight={prompt: 1, promt: 1}"]
    [row] = preprocess(write([{"prompt": "the", "completion": " sea"}]), *options)
    assert tokenizer.decode(learned(row)) == "the sea<eos>"
    assert "No record has a region or role named promt," in capsys.readouterr().err


def test_an_inverted_mask():
    plain, inverted = preprocess(write(texts(3))), preprocess("raw.jsonl", "--inverted_mask=true", out="other")
    np.testing.assert_array_equal(plain[:, 1], 1 - inverted[:, 1])


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"prompt": "why", "chosen": "the sea", "rejected": "salt"}, []),
        ({"chosen": chat("why", "the sea")["messages"], "rejected": chat("why", "salt")["messages"]}, []),
    ],
)
def test_preferences_in_a_chat_template(tokenizer, record, options):
    [row] = preprocess(write([record]), "--mode", "dpo", *options, length=64)
    for rows, answer in ((row[:3], "the sea"), (row[3:], "salt")):
        assert tokenizer.decode(whole(rows)) + "\n" == tokenizer.apply_chat_template(
            chat("why", answer)["messages"], tokenize=False
        )
        assert tokenizer.decode(learned(rows)) == f"{answer}<end>"


def test_preferences_as_whole_dialogues_with_a_long_prompt(tokenizer):
    Path("tok/chat_template.jinja").unlink()
    start = "Human: " + "salt " * 60 + "Assistant:"
    record = {"chosen": f"{start} the sea", "rejected": f"{start} a boat turns home"}
    [row] = preprocess(
        write([record]), "--mode", "dpo", "--read_hook_kwargs={prompt_key: null}", "--response_delimiter="
    )
    chosen, rejected = (tokenizer.decode(whole(each)) for each in (row[:3], row[3:]))
    assert chosen.removesuffix(" the sea<eos>") == rejected.removesuffix(" a boat turns home<eos>")
    assert chosen.startswith("<bos> salt")


def test_nlg_takes_ids_or_text(tokenizer):
    records = [{"context": [5, 6], "completion": [7, 8]}, {"context": "a lamp", "completion": " the sea"}]
    ids, text = preprocess(write(records), "--mode", "nlg", "--min_sequence_len=0")
    assert (whole(ids), learned(ids)) == ([5, 6, 7, 8], [7, 8])
    assert (tokenizer.decode(whole(text)), tokenizer.decode(learned(text))) == (
        "<bos>a lamp<eos> the sea<eos>",
        " the sea<eos>",
    )


def test_a_tokenizer_of_the_users():
    options = ["--source", write(["héllo"]), "--custom_tokenizer=own:Bytes", "--tokenizer_params={shift: 1}"]
    assert main(["preprocess", *options, "--max_seq_length", "8"]) == 0
    assert whole(stored("output")[0]) == [*(byte + 1 for byte in "héllo".encode()), 256]


@pytest.mark.parametrize("name", ["gpt2tokenizer", "neoxtokenizer"])
def test_tokenizers_from_model_zoos_files(tokenizer, name):
    tokenizer.backend_tokenizer.model.save(".")
    files = "vocab.json, vocab_file: merges.txt" if name == "gpt2tokenizer" else "tok/tokenizer.json"
    options = [
        "--source",
        write(texts(1)),
        f"--custom_tokenizer={name}",
        f"--tokenizer_params={{encoder_file: {files}}}",
    ]
    assert main(["preprocess", *options, "--eos_id=0"]) == 0
    assert whole(stored("output")[0]) == [
        *tokenizer.encode(texts(1)[0], add_special_tokens=name != "gpt2tokenizer"),
        EOS,
    ]


def test_a_token_generator_of_the_users(tokenizer):
    rows = preprocess(write(texts(9)), "--token_generator=own:Lengths", "--dataset.factor=2", "--shuffle")
    assert (rows[:, 0, 0] == 2 * stored(name="extra")[:, 0]).all()
    assert sorted(rows[:, 0, 0]) == sorted(2 * len(tokenizer.encode(each)) for each in texts(9))


def test_wikitext_is_detokenized(tokenizer):
    [row] = preprocess(
        write(['= = Ships = = \n A well @-@ known ( old ) " boat " , 1 @,@ 000 t .']),
        "--wikitext_detokenize=true",
        length=64,
    )
    assert tokenizer.decode(whole(row)) == '<bos>== Ships ==\nA well-known (old) "boat", 1,000 t.<eos>'


def test_a_setting_that_the_mode_does_not_read_is_named(capsys):
    preprocess(write(texts(1)), "--sep_token=x", "--min_sequence_len=3", "--short_seq_prob=0.1")
    assert "no effect here: processing.min_sequence_len, dataset.sep_token." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--processing.max_seq_len=8"], "processing.max_seq_len: unknown key. Did you mean 'max_seq_length'?"),
        (["--use_ftfy=maybe"], "processing.use_ftfy: expected true or false, got 'maybe'"),
        (["--read_hook", "chta"], "unknown hook 'chta'. There are: chat_read_hook"),
        (["--read_hook", "own:nothing", "--mode", "dpo"], "cannot import own:nothing"),
        (["--read_hook", "text", "--mode", "dpo"], "text_read_hook is for pretraining"),
        (["--read_hook", "text", "--prompt_key", "q"], "unexpected keyword argument 'prompt_key'"),
        (["--fim_rate=2"], "from 0 to 1"),
        (["--fim_rate=1", "--fim_prefix_tok=<pre>"], "'<pre>' is not one token"),
        (["--eos_id=999"], "beyond the"),
        (["--tokenizer", "./nowhere"], "./nowhere is not a tokenizer's folder"),
        (["--is_multimodal=true"], "setup.image_dir: name the folder"),
        (["--semantic_loss_weight={a: 0.5}"], "semantic_loss_weight.a: expected an integer"),
        (["--shufle"], "--shufle: unknown option"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_written(capsys, options, expected):
    assert expected in refusal(capsys, write(texts(1)), *options)
    assert not Path("out").exists()


def test_infilling_never_runs_one_document_into_another(tokenizer):
    rows = preprocess(write([f"{word} " * (9 + 7 * at) for at, word in enumerate(WORDS)]), "--fim_rate=0", length=48)
    texts = [tokenizer.decode(whole(row)) for row in rows]
    assert all(text.count("<bos>") == text.count("<eos><bos>") + 1 for text in texts)
    assert any("<eos><bos>" in text for text in texts)
