"""Model Zoo's own outputs, from its own files."""

import json

import numpy as np
import pytest
import yaml
from ftfy import fix_text
from raw_files import counts, learned, stored
from transformers import AutoTokenizer

from lightning_wse.cli import main

EOS = 50256


@pytest.fixture
def case(shared, hub, tmp_path, monkeypatch):
    def run(name):
        folder = shared / "golden/preprocessing" / name
        hub(yaml.safe_load((folder / "config.yaml").read_text())["processing"]["huggingface_tokenizer"])
        monkeypatch.chdir(folder)
        assert main(["preprocess", "--config", "config.yaml", "-o", str(tmp_path / name)]) == 0
        return stored(tmp_path / name), stored("output")

    return run


def stream(shared, repair):
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    lines = (shared / "golden/preprocessing/inputs/text/docs.jsonl").read_text().splitlines()
    documents = [repair(json.loads(line)["text"]).strip() for line in lines]
    return [token for each in documents if each for token in [*tokenizer.encode(each), EOS]]


@pytest.mark.parametrize(
    "name", ["finetuning", "finetuning_truncate", "finetuning_vsl", "finetuning_chat", "pretraining_split_text"]
)
def test_these_cases_are_identical(case, tmp_path, name):
    np.testing.assert_array_equal(*case(name))
    ours, theirs = counts(tmp_path / name), counts("output")
    for key in ("n_examples", "successful_files", "eos_id", "pad_id", "vocab_size", "num_tokens", "loss_valid_tokens"):
        assert ours[key] == theirs[key], key


@pytest.mark.parametrize("name", ["pretraining", "pretraining_two_files", "pretraining_no_ftfy"])
def test_packing_has_eos_after_each_document_and_loses_no_token(case, shared, name):
    ours, _ = case(name)
    assert [ours[0, 0, 0], *learned(ours)] == stream(shared, str if "no_ftfy" in name else fix_text)
    if "no_ftfy" not in name:
        np.testing.assert_array_equal(ours[:-1], stored("../pretraining_split_text/output"))


def test_unpacked_rows_differ_only_after_a_cut(case):
    ours, theirs = case("pretraining_unpacked")
    assert ours.shape == theirs.shape
    assert np.flatnonzero((ours != theirs).any((1, 2))).tolist() == [2, 3]
    assert ours[2, 0, 0] == ours[1, 2, -1]
    assert [each for each in learned(ours[1:4]) if each in learned(theirs[1:4])][-18:] == learned(theirs[3])


def test_rows_of_variable_length_differ_only_by_the_token_at_a_cut(case):
    ours, theirs = case("pretraining_vsl")
    assert np.flatnonzero((ours != theirs).any((1, 2))).tolist() == [5]
    assert ours[5, 0, 0] == ours[0, 2, -1]
    np.testing.assert_array_equal(ours[5, :4, 1:], theirs[5, :4, :-1])


@pytest.mark.parametrize(
    "name", ["autoregressive_lm", "fim_aug", "hf_autoregressive_lm", "summarization", "multi_turn_dialogue", "dpo"]
)
def test_model_zoos_examples_run_once_their_placeholders_are_filled(shared, hub, tmp_path, name):
    record = {
        "text": "A keeper tends her lamp, night after night, all year. " * 3,
        "source": "One two " * 9,
        "target": "Three",
    }
    record |= {"messages": [{"role": role, "content": "Hello there"} for role in ("user", "assistant")]}
    (tmp_path / "raw.jsonl").write_text(json.dumps(record | {"prompt": "Why?", "chosen": "So.", "rejected": "No."}))
    options = ["--source", tmp_path / "raw.jsonl", "-o", tmp_path / "out", "--max_seq_length", 128]
    options += ["--tokenizer", hub("HuggingFaceTB/SmolLM2-135M-Instruct")]
    if name == "dpo":
        options += [f"--{key}_key={key}" for key in ("prompt", "chosen", "rejected")]
    if name == "fim_aug":
        names = {"prefix": "<reponame>", "middle": "<filename>", "suffix": "<gh_stars>"}
        options += [f"--fim_{part}_tok={token}" for part, token in names.items()]
    path = shared / f"corpus/modelzoo-2.4/preprocess/{name}_preprocessing.yaml"
    assert main(["preprocess", str(path), *map(str, options)]) == 0
    assert stored(tmp_path / "out").shape == (1, 6 if name == "dpo" else 3, 128)
