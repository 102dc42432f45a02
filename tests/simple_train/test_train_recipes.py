"""`train:` in a recipe."""

import dataclasses
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from ranks import launch
from simple_runs import LLAMA, assert_equal, names, scalars

from lightning_wse import SimpleTrainConfig
from lightning_wse.cli import main
from lightning_wse.models import LanguageModel

ROOT = Path(__file__).parents[2]
MODULE = """
import math, os, signal
from lightning_wse.models import LanguageModel

FACTORS = {2: math.nan, 6: float(os.environ["WSE_TEST_SPIKE"])}

class Planted(LanguageModel):
    def training_step(self, batch, index):
        if self.global_step == int(os.environ.get("WSE_TEST_KILL", -1)):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().training_step(batch, index) * FACTORS.get(self.global_step, 1)
"""
TRAIN = {
    "num_train_steps": 12,
    "learning_rate": 1e-3,
    "warmup": 2,
    "cycle_length": 6,
    "rewarmup": 2,
    "train_seq_len": 8,
}
TRAIN |= {
    "train_batch_size": [{"start": 0, "value": 8}, {"start": 4, "value": 16}],
    "ema_beta": 0.8,
    "skip_bad_steps": 10,
}
TRAIN |= {"steps_per_eval": 4, "max_eval_batches": 2, "steps_per_hf_export": 100, "env_vars": {"WSE_TEST_SPIKE": 30}}
RECIPE = {
    "model": {"class_path": "planted.Planted", "init_args": LLAMA | {"vocab_size": 256, "dropout_rate": 0.1}},
    "data": {"class_path": "lightning_wse.data.PydocDataModule", "init_args": {"data_dir": "text"}},
    "train": TRAIN,
    "trainer": {"accelerator": "cpu", "devices": 1, "enable_progress_bar": False},
}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("WSE_TEST_SPIKE", "1")
    Path("planted.py").write_text(MODULE)
    Path("mine.yaml").write_text(yaml.safe_dump(RECIPE))
    yield
    sys.modules.pop("planted", None)


def converted(capsys, *args):
    capsys.readouterr()
    assert main(["config", "convert", *args]) == 0
    return yaml.safe_load(capsys.readouterr().out)


def fit_in(folder, *args):
    os.chdir(folder)
    return main(["fit", *args])


def test_a_run_survives_a_spike_a_nan_and_a_kill_and_exports(tmp_path):
    options = ["mine.yaml", "--trainer.strategy.memoryx=disk", "--save_interval=1e-9"]
    assert main(["config", "convert", "mine.yaml", "-o", "native.yaml"]) == 0
    assert main(["fit", "native.yaml"]) == 0
    shutil.move("runs/mine", "unbroken")
    assert launch(fit_in, tmp_path, *options, ranks=1, environment=lambda _: {"WSE_TEST_KILL": 8})[0] == [
        -signal.SIGKILL
    ]
    assert names("runs/mine/checkpoints") == ["step-7.temporary.ckpt"]
    assert main(["fit", *options]) == 0
    resumed, unbroken = (
        torch.load(f"{each}/checkpoints/step-11.ckpt", weights_only=True) for each in ("runs/mine", "unbroken")
    )
    assert resumed["callbacks"]["SkipBadSteps"]["skipped"] == [2, 6]
    for entry in (
        lambda each: each["state_dict"],
        lambda each: each["callbacks"]["WeightEMA"],
        lambda each: each["optimizer_states"][0]["state"],
    ):
        assert_equal(entry(resumed), entry(unbroken))
    assert scalars("runs/mine", "ema/val_loss") == scalars("unbroken", "ema/val_loss")
    assert list(scalars("unbroken", "ema/val_loss")) == [4, 8, 11]
    average, tokens = LanguageModel(**RECIPE["model"]["init_args"]).eval(), torch.arange(8)[None]
    average.load_state_dict(resumed["callbacks"]["WeightEMA"]["weights"], strict=False)
    exported = transformers.AutoModelForCausalLM.from_pretrained("runs/mine/hf/step-11")
    torch.testing.assert_close(exported(tokens).logits, average.model.logits(tokens))


@pytest.mark.slow
def test_validate_scores_the_newest_checkpoint_and_its_average(capsys):
    assert main(["fit", "mine.yaml"]) == 0
    capsys.readouterr()
    assert main(["validate", "mine.yaml", "--trainer.logger=false"]) == 0
    found = dict(re.findall(r"(\S*val_loss)\W+([\d.]+)", capsys.readouterr().out))
    assert {tag: float(each) for tag, each in found.items()} == pytest.approx(
        {tag: scalars("runs/mine", tag)[11] for tag in ("val_loss", "ema/val_loss")}
    )


def test_options_and_later_files_go_over_the_fields(capsys):
    data = {"class_path": "HDF5DataModule", "init_args": {"train": {"data_dir": "a"}, "val": [{"data_dir": "b"}]}}
    Path("mine.yaml").write_text(yaml.safe_dump(RECIPE | {"data": data, "trainer": {}}))
    resources = "--train.resources={device: {kind: gpu, count: 2}, replicas: 4}"
    native = converted(capsys, "mine.yaml", "--train.learning_rate=3e-4", "--train.watch.interval", "0", resources)
    assert native["optimizer_config"]["learning_rate"] == 3e-4
    hardware = [native["trainer"][name] for name in ("accelerator", "devices", "num_nodes", "precision")]
    assert hardware == ["gpu", 2, 4, "bf16-mixed"]
    Path("more.yaml").write_text("train: {num_train_steps: 20}\ntrainer: {callbacks: [{class_path: ComputeNorm}]}")
    trainer = converted(capsys, "mine.yaml", "more.yaml")["trainer"]
    assert trainer["default_root_dir"] == "runs/mine+more"
    classes = [each["class_path"].rpartition(".")[2] for each in trainer["callbacks"]]
    assert (trainer["max_steps"], classes[0], {"Watch", "WeightEMA"} <= {*classes}) == (20, "ComputeNorm", True)


def test_the_order_of_an_optimizers_options_does_not_matter(capsys):
    Path("mine.yaml").write_text(yaml.safe_dump(RECIPE | {"train": {"train_batch_size": 2, "num_train_steps": 2}}))
    options = ["--train.optimizer_config.learning_rate=0.02", "--train.optimizer_config.type=muon"]
    assert converted(capsys, "mine.yaml", *options)["optimizer_config"] == {"type": "muon", "learning_rate": 0.02}


def test_there_is_nothing_to_validate_before_a_fit(capsys):
    assert main(["validate", "mine.yaml"]) == 2
    assert "there is no checkpoint in runs/mine/checkpoints" in capsys.readouterr().err


@pytest.mark.slow
def test_the_parts_serve_phases(capsys):
    assert main(["fit", "mine.yaml"]) == 0
    native = converted(
        capsys, "mine.yaml", "--trainer.default_root_dir=more", "--train.initialize_from_checkpoint_path=runs/mine"
    )
    Path("phases.yaml").write_text(yaml.safe_dump(native | {"phases": [{}, {}]}))
    assert main(["fit", "phases.yaml"]) == 2
    assert "Give each phase its own folder" in capsys.readouterr().err
    native["trainer"]["callbacks"] = native["trainer"]["callbacks"][:4]
    still = {"optimizer_config": {"learning_rate": 0}}
    Path("phases.yaml").write_text(yaml.safe_dump(native | {"phases": [{}, still]}))
    assert main(["fit", "phases.yaml"]) == 0
    assert_equal(*(torch.load(f"more/checkpoints/phase-{each}.ckpt")["state_dict"] for each in (1, 2)))


def test_a_version_1_recipe_still_translates(capsys):
    native = converted(capsys, str(ROOT / "tests/formats/v1/simple-train.yaml"))
    assert (native["trainer"]["max_steps"], native["optimizer_config"]["cycle_length"]) == (200, 100)


def test_plan_counts_the_optimizer_and_the_average(capsys):
    recipe = yaml.safe_load((ROOT / "recipes/simple_train.yaml").read_text())
    recipe["train"] = {
        "train_batch_size": 4,
        "num_train_steps": 7,
        "optimizer_config": {"type": "lion"},
        "ema_beta": 0.9,
    }
    Path("mine.yaml").write_text(yaml.safe_dump(recipe))
    assert main(["plan", "mine.yaml", "--json"]) == 0
    [phase] = json.loads(capsys.readouterr().out)["phases"]
    assert (phase["memoryx_bytes"], phase["projection"]["steps"]) == (phase["parameters"] * 4 * 4, 7)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, ["--train.learning_rat=1"], "train.learning_rat: unknown key. Did you mean 'learning_rate'?"),
        ({"train": {"learning_rate": 1}}, [], "train.train_batch_size: this key is required"),
        ({}, ["--train.optimizer_config.type=muon"], "train.learning_rate, warmup, rewarmup, cycle_length would be"),
        ({}, ["--trainer.max_steps=5"], "trainer.max_steps conflicts with num_train_steps"),
        ({}, ["--train.resources.device=cpu"], "trainer.accelerator conflicts with resources"),
        ({"optimizer": {"class_path": "SGD"}}, [], "optimizer: it would be ignored"),
        ({"phases": [{}]}, [], "phases: a recipe with `train:` is one run"),
        ({"ckpt_path": "a.ckpt"}, [], "Use train.initialize_from_checkpoint_path"),
        ({"save_interval": 0}, [], "save_interval must be a positive number"),
        ({}, ["--trainer.callbacks=[]"], "would drop those of `train:`"),
        ({}, ["--ckpt_path=a.ckpt", "--train.initialize_from_hf=gpt2"], "two sources of weights"),
        ({}, ["--train.train_seq_len=64"], "train.train_seq_len: it is 64, and the model has 16 positions"),
        pytest.param({}, ["--model.optimizer.lr=1"], "`optimizer` and `lr_scheduler` would be", marks=pytest.mark.slow),
    ],
)
def test_conflicts_are_named_before_anything_is_written(capsys, change, options, message):
    Path("mine.yaml").write_text(yaml.safe_dump(RECIPE | change))
    assert main(["fit", "mine.yaml", *options]) == 2
    assert message in capsys.readouterr().err.partition("lightning-wse: error: mine.yaml: ")[2]
    assert not Path("runs").exists()


def test_the_page_has_all_forty_fields():
    page, fields = (ROOT / "docs/simple-train.md").read_text(), dataclasses.fields(SimpleTrainConfig)
    assert (len(fields), [each.name for each in fields if f"`{each.name}`" not in page]) == (40, [])
