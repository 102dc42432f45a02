"""The families of text through the command: what must not change a run, and what `plan` reads."""

import json
import os
from pathlib import Path

import encoder_files as files
import numpy as np
import pytest
import yaml
from ranks import on_ranks
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_wse.cli import main

SIZES = {"vocab_size": len(files.TOKENS), "hidden_size": 16, "num_hidden_layers": 1, "num_heads": 2, "filter_size": 32}
BODY = SIZES | {"max_position_embeddings": files.LENGTH, "dropout_rate": 0.0, "attention_dropout_rate": 0.0}
SCORED = {"compute_eval_metrics": True}


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def bert():
    loader = files.unmasked("d") | {"dynamic_mlm_scale": True, "mask_whole_word": True}
    return BODY | {"name": "bert"}, loader | {"data_processor": "BertCSVDynamicMaskDataProcessor"}


def answers():
    loader = files.questions("d") | {"data_processor": "BertQADataProcessor"}
    return BODY | SCORED | {"name": "bert/question_answering"}, loader


def proteins():
    loader = files.labelled("d") | {"data_processor": "SequenceClassificationDataProcessor"}
    return BODY | SCORED | {"name": "esm2/classification", "num_labels": 3}, loader


def dpr():
    model = {"name": "dpr", "encoder": BODY, "mutual_information": True}
    return model | SCORED, files.passages("d") | {"data_processor": "DPRHDF5DataProcessor"}


def t5():
    vocabulary = files.vocabulary("d", ["<pad>", "</s>", "<unk>", "<s>", *files.WORDS])["vocab_file"]
    Path("d/a.txt").write_text("".join(f"{files.words(each, 3 + 2 * each)}\n" for each in range(10)))
    Path("d/meta.dat").write_text("a.txt 10\n")
    model = {"name": "t5", "src_vocab_size": 20, "extra_ids": 2, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2}
    model |= {"encoder_num_hidden_layers": 1, "dropout_rate": 0.0, "mlm_loss_scaling": "num_masked"}
    loader = {"data_processor": "T5DynamicDataProcessor", "src_data_dir": "d", "src_vocab_file": vocabulary}
    return model, loader | {"extra_ids": 2, "src_max_sequence_length": 24, "tgt_max_sequence_length": 8}


def dpo():
    rows = np.random.default_rng(0).integers(len(files.TOKENS), size=(12, 6, 8))
    rows[:, 1::3] %= 2
    loader = files.write_arrays("d", data=rows) | {"data_processor": "DpoHDF5DataProcessor"}
    return {"name": "dpo", "policy_model": BODY, "dpo": {"beta": 1.0}}, loader


def write(model, loader, size=4, loop=(), **init):
    init |= {"model": model, "seed": 1, "optimizer": {"SGD": {"lr": 0.1}}, "logging": {"log_steps": 1}}
    init |= {"loop": {"max_steps": 3, "eval_frequency": 3, **dict(loop)}, "checkpoint": {"steps": 2}}
    fit = {"train_dataloader": loader | {"batch_size": size, "shuffle": True}}
    fit["val_dataloader"] = loader | {"batch_size": 4}
    Path("run.yaml").write_text(yaml.safe_dump({"trainer": {"init": init, "fit": fit}}))


def fit(folder, *flags):
    assert main(["fit", "run.yaml", "-o", folder, *flags]) == 0


def last_figures(folder):
    events, parts = EventAccumulator(f"{folder}/events").Reload(), ("loss", "eval/", "reward", "logps", "wise_grad")
    tags = [tag for tag in events.Tags()["scalars"] if any(each in tag for each in parts)]
    return {tag: events.Scalars(tag)[-1].value for tag in tags}


def assert_same_figures(folder, other):
    expected = last_figures(other)
    assert "loss" in expected
    assert any("eval/" in tag for tag in expected)
    assert last_figures(folder) == pytest.approx(expected, rel=1e-4, abs=1e-5)


def _fit_on_rank(folders):
    for folder in folders:
        os.chdir(folder)
        fit("two", "--trainer.devices=2")


@pytest.mark.slow
def test_two_ranks_give_the_figures_of_one(tmp_path, monkeypatch):
    folders = {tmp_path / each.__name__: each for each in (bert, dpr, t5, dpo)}
    for folder, family in folders.items():
        folder.mkdir()
        monkeypatch.chdir(folder)
        write(*family())
        fit("one")
    on_ranks(_fit_on_rank, [*folders], seconds=300)
    for folder in folders:
        assert_same_figures(folder / "two", folder / "one")


@pytest.mark.slow
def test_rewards_are_those_of_the_whole_step():
    model, loader = dpo()
    write(model, loader, size=6)
    fit("whole")
    callbacks = [{"GlobalFlags": {"csx.performance.micro_batch_size": 2}}]
    write(model, loader, size=3, loop={"grad_accum_steps": 2}, callbacks=callbacks)
    fit("parts")
    assert last_figures("whole")["reward_margins"] != 0
    assert_same_figures("parts", "whole")


@pytest.mark.slow
@pytest.mark.parametrize("family", [answers, proteins])
def test_a_task_resumes(family):
    model, loader = family()
    write(model | {"dropout_rate": 0.1}, loader)
    fit("whole")
    fit("resumed", "--checkpoint_path", "whole/checkpoint_2.mdl")
    assert_same_figures("resumed", "whole")


@pytest.mark.parametrize("family", [pytest.param(proteins, marks=pytest.mark.slow), t5])
def test_plan_does_not_read_a_large_corpus_through(capsys, family):
    model, loader = family()
    if family is proteins:
        loader["data_dir"] = "d/0.csv"
    write(model, loader, loop={"max_steps": None, "num_epochs": 1})

    def projection():
        capsys.readouterr()
        assert main(["plan", "run.yaml", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["phases"][0]["projection"]

    small = projection()
    with open("d/0.csv" if family is proteins else "d/a.txt", "a") as file:
        file.write((" " * 2**16 + "\n") * 2**8)
    large = projection()
    assert (small["steps"] > 0, large["steps"]) == (True, None)
    assert large["samples_per_second"] == small["samples_per_second"]
