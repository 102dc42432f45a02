"""Recipes read the same however they were saved, mistakes get a short message, and faults keep their traceback."""

import argparse
import time
import traceback
from pathlib import Path

import pytest
import torch
from cli_workspace import RECIPE, printed_config, refusal, workspace  # noqa: F401

from lightning_wse.cli import main

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + RECIPE,
        RECIPE.replace("\n", "\r\n"),
        RECIPE.replace("0.00001", "1e-05"),
        RECIPE.replace("logger: false", "logger: &off false").replace("bar: false", "bar: *off"),
        RECIPE.replace("  max_epochs: 2", "  <<: {max_epochs: 2, logger: true}"),
        f"# café\n---\n{RECIPE}...\n",
    ],
    ids=["bom", "crlf", "exponent", "anchor", "merge", "markers"],
)
def test_saved_forms_read_the_same(capsys, text):
    Path("saved.yaml").write_bytes(text.encode())
    assert printed_config(capsys, "saved.yaml") == printed_config(capsys, "recipe.yaml")


def bomb(level):
    lines = [f"a{n}: &a{n} " + level.format(", ".join([f"*a{n - 1}"] * 10)) for n in range(1, 12)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


BAD_RECIPES = {
    "syntax": ("model: [1,\ntrainer: {", "line 3: invalid YAML"),
    "empty": ("", "mapping"),
    "prose": ("some words\n" * 100, "mapping"),
    "list": ("- model: a\n" * 100, "mapping"),
    "repeated key": (RECIPE + "  max_epochs: 3\n", "line 26: the key 'max_epochs' appears twice"),
    "unknown argument": (RECIPE.replace("width", "widht"), "widht"),
    "bad value": (RECIPE.replace("max_epochs: 2", "max_epochs: two"), "trainer.max_epochs"),
    "bad argument": (RECIPE.replace("width: 8", "width: wide"), "model.width: "),
    "no module": (RECIPE.replace("my_models.Points", "no_models.Points"), "no_models"),
    "no class": (RECIPE.replace("my_models.Report", "my_models.Repot"), "Repot"),
    "size": ("#" * 2**20 + "\n" + RECIPE, "1,048,576 bytes"),
    "aliases": (bomb("[{}]"), "100,000"),
    "merges": (bomb("{{<<: [{}]}}"), "100,000"),
    "cycle": ("model: &a [*a]", "alias"),
    "extreme depth": ("model: " + "[" * 500_000, "line 1"),
    "depth": ("model: " + "[" * 200, "64 levels"),
}


@pytest.mark.parametrize(("text", "expected"), BAD_RECIPES.values(), ids=BAD_RECIPES)
def test_bad_recipe_is_refused_quickly_by_name(capsys, text, expected):
    Path("bad.yaml").write_text(text)
    start = time.process_time()
    message = refusal(capsys, "fit", "bad.yaml")
    assert time.process_time() - start < 3
    assert "bad.yaml" in message
    assert expected in message


def test_unknown_key_is_given_with_its_path(capsys):
    Path("bad.yaml").write_text(RECIPE + "  max_epoch: 3\n")
    message = refusal(capsys, "fit", "bad.yaml")
    assert "trainer" in message
    assert "max_epoch" in message


def test_other_encoding_is_refused(capsys):
    Path("bad.yaml").write_text(RECIPE, encoding="utf-16")
    assert "UTF-8" in refusal(capsys, "fit", "bad.yaml")


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("absent.yaml", "absent.yaml"),
        ("--trainer.max_epoch=1", "trainer.max_epoch"),
        ("--trainer.max_epochs=-5", "max_epochs"),
        ("--trainer.strategy=wes", "wes"),
        ("--trainer.strategy.memoryx=tape", "tape"),
        ("--trainer.strategy.memory=disk", "memory"),
        ("--trainer.strategy.device_budget=lots", "lots"),
        ("--trainer.default_root_dir=recipe.yaml/out", "recipe.yaml"),
        ("--optimizer.lr=-1", "learning rate"),
        ("--optimizer=null", "`optimizer` section"),
        ("--ckpt_path=absent.ckpt", "no checkpoint at absent.ckpt"),
        ("--ckpt_path=recipe.yaml", "not a checkpoint"),
    ],
)
def test_bad_option(capsys, option, expected):
    assert expected in refusal(capsys, "fit", "recipe.yaml", option)


def test_model_is_required(capsys):
    assert "model" in refusal(capsys, "fit")


def test_unusable_memoryx_folder(capsys):
    options = ["--trainer.strategy.memoryx=disk", "--trainer.strategy.memoryx_dir=recipe.yaml/scratch"]
    assert "recipe.yaml/scratch" in refusal(capsys, "fit", "recipe.yaml", *options)


def test_model_too_large_for_memoryx(capsys):
    assert "MemoryX" in refusal(capsys, "fit", "recipe.yaml", "--model=my_models.Huge")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"weight": torch.ones(1)}, "not a Lightning checkpoint"),
        ({"state_dict": {}, "extra": argparse.Namespace()}, "--weights_only=false"),
        ({"state_dict": {}, "hyper_parameters": {"width": "wide"}}, "do not fit the model"),
    ],
)
def test_unusable_checkpoint(capsys, content, expected):
    torch.save(content, "bad.ckpt")
    assert expected in refusal(capsys, "validate", "recipe.yaml", "--ckpt_path=bad.ckpt")


@pytest.mark.parametrize("place", ["init", "step"])
def test_fault_in_the_model_keeps_its_traceback(place):
    with pytest.raises(ValueError, match="own fault"):
        main(["fit", "recipe.yaml", f"--model.fail_in={place}"])


def test_fault_in_a_trainer_argument_keeps_its_class():
    with pytest.raises(KeyError, match="own fault"):
        main(["fit", "recipe.yaml", "--trainer.logger=my_models.BrokenLogger"])


@pytest.mark.parametrize("source", ["import not_installed", "int('x')", "None.x", "1 / 0", "def broken(:"])
def test_fault_on_import_keeps_its_traceback(source):
    Path("my_models.py").write_text(source)
    with pytest.raises(Exception) as fault:  # noqa: PT011
        main(["fit", "recipe.yaml"])
    assert 'my_models.py", line 1' in "".join(traceback.format_exception(fault.value))
