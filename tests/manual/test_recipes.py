"""Every file of recipes/ trains, shortened only by options."""

import json
import shlex
from pathlib import Path

import pytest
import torch
import yaml
from example_runs import command
from furniture import tokens
from manual_pages import ROOT, prose

from lightning_wse.formats import load_mdl

# tests/recipe/test_finetuning_tutorial.py runs these.
OF_THE_TUTORIAL = {"finetune", "finetune_lora", "longer_context"}
WITH_PHASES = {"phases", "spdf", "sparse_ift"}
TWO_STEPS = "--trainer.max_steps=2 --trainer.limit_val_batches=1"
FEW_QUESTIONS = "--trainer.callbacks.eeh_args='{tasks: python_spelling, limit: 4}'"
# The options, and the checkpoint of the last phase that trains.
SHORTENED = {
    "quickstart": (f"{TWO_STEPS} {FEW_QUESTIONS}", "version_0/checkpoints/*.ckpt"),
    "downstream": (f"{TWO_STEPS} --trainer.val_check_interval=2", "lightning_logs/version_0/checkpoints/*.ckpt"),
    "phases": (f"{TWO_STEPS} --trainer.limit_test_batches=1", "checkpoints/phase-3.ckpt"),
    "spdf": (TWO_STEPS, "checkpoints/phase-2.ckpt"),
    "sparse_ift": (TWO_STEPS, "checkpoints/phase-2.ckpt"),
    "simple_train": ("--train.num_train_steps=2 --train.max_eval_batches=1", "checkpoints/step-1.ckpt"),
}


def test_none_is_forgotten():
    names = {each.stem for each in (ROOT / "recipes").iterdir()}
    assert names == {*SHORTENED, *OF_THE_TUTORIAL, "llama3_8b"}
    assert [name for name in names if f"`{name}`" not in prose("docs/recipes.md")] == []


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in WITH_PHASES)) for name in SHORTENED]
)
def test_it_trains(name):
    options, last = SHORTENED[name]
    command(f"lightning-wse config pull {name}")
    command(f"lightning-wse fit {name}.yaml {options}")
    [path] = Path("runs", name).glob(last)
    checkpoint = torch.load(path)
    assert checkpoint["global_step"] == 2
    assert all(each.isfinite().all() for each in checkpoint["state_dict"].values())


def optimizer_of(config):
    found = config["model"]["init_args"]["optimizer"]
    return found["class_path"], found["init_args"]["lr"], found["init_args"]["weight_decay"]


def test_a_phases_optimizer_takes_no_argument_of_the_one_that_it_replaces(capsys):
    command(f"lightning-wse fit {shlex.quote(str(ROOT / 'recipes/phases.yaml'))} --print_config")
    assert [optimizer_of(each) for each in yaml.safe_load(capsys.readouterr().out)["phases"][1:3]] == [
        ("torch.optim.AdamW", 0.002, 0.1),
        ("torch.optim.SGD", 0.001, 0),
    ]


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("optimizer=SGD", ("torch.optim.SGD", 0.001, 0)),
        ("optimizer.lr=0.5", ("torch.optim.AdamW", 0.5, 0.01)),
        ("num_heads=2", ("torch.optim.AdamW", 0.001, 0.01)),
    ],
)
def test_nor_does_a_models_take_any_of_the_default_one(option, expected, capsys):
    command(f"lightning-wse fit --model=lightning_wse.models.LanguageModel --model.{option} --print_config")
    assert optimizer_of(yaml.safe_load(capsys.readouterr().out)) == expected


@pytest.mark.slow
def test_llama_3_is_planned(capsys):
    command("lightning-wse config pull llama3_8b")
    capsys.readouterr()
    command("lightning-wse plan llama3_8b.yaml --json")
    phases = json.loads(capsys.readouterr().out)["phases"]
    assert [each["parameters"] for each in phases] == [8_030_261_248] * 2
    assert phases[0]["memoryx_bytes"] == pytest.approx(16 * 8_030_261_248)


@pytest.mark.slow
def test_llama_3_trains_shrunk():
    tokens("data/llama3_8192/train", "data/llama3_8192/val")
    tokens("data/llama3_512/train", "data/llama3_512/val", length=512)
    model = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 1, "num_heads": 8, "filter_size": 32}
    options = [f"--trainer.init.model.{key}={value}" for key, value in (model | {"rotary_dim": 4}).items()]
    options += [f"--trainer.fit.{each}_dataloader.batch_size=2" for each in ("train", "val")]
    options += ["--trainer.init.loop.num_steps=2", "--eval_steps=1"]
    command("lightning-wse config pull llama3_8b")
    command(f"lightning-wse fit llama3_8b.yaml {' '.join(options)}")
    first, second = (load_mdl(f"runs/llama3_8b/checkpoint_{step}.mdl")["model"] for step in (2, 4))
    assert (second["model.lm_head.weight"] - first["model.lm_head.weight"]).abs().max() > 0
