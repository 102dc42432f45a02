"""Writes recipes of phases into a fresh folder, and runs the command on them."""

import copy
import sys
from pathlib import Path

import phase_models
import pytest
import torch
import yaml

from lightning_wse.cli import main

BASE = {
    "seed_everything": 3,
    "model": {"class_path": "phase_models.Net"},
    "data": {"class_path": "phase_models.Points"},
    "optimizer": {"class_path": "torch.optim.AdamW", "init_args": {"lr": 0.01}},
    "trainer": {
        "accelerator": "cpu",
        "max_steps": 3,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "limit_val_batches": 0,
        "log_every_n_steps": 1,
        "default_root_dir": "out",
        "callbacks": [{"class_path": "phase_models.Watch"}],
    },
}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    phase_models.STOP.clear()


def write(*phases, trainer=(), **sections):
    recipe = copy.deepcopy(BASE) | sections
    recipe["trainer"].update(trainer)
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe | ({"phases": list(phases)} if phases else {})))


def command(*args):
    """What `Watch` saw in each phase that ran."""
    phase_models.SEEN.clear()
    assert main(args) == 0
    return list(phase_models.SEEN)


def fit(*options):
    return command("fit", "recipe.yaml", *options)


def refusal(capsys, *args):
    phase_models.SEEN.clear()
    capsys.readouterr()
    assert main(args or ["fit", "recipe.yaml"]) == 2
    assert not phase_models.SEEN
    [message] = capsys.readouterr().err.partition("lightning-wse: error: ")[2].splitlines()
    return message


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
