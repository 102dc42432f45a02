"""A user's folder, holding their module and a recipe."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

from lightning_wse.cli import main

RECIPE = """\
seed_everything: 7
model:
  class_path: my_models.Regressor
  init_args:
    width: 8
data:
  class_path: my_models.Points
optimizer:
  class_path: torch.optim.AdamW
  init_args:
    lr: 0.01
    eps: 0.00001
lr_scheduler:
  class_path: torch.optim.lr_scheduler.ExponentialLR
  init_args:
    gamma: 0.5
trainer:
  accelerator: cpu
  max_epochs: 2
  logger: false
  enable_progress_bar: false
  enable_model_summary: false
  default_root_dir: out
  callbacks:
    - class_path: my_models.Report
"""
CHECKPOINT = "out/checkpoints/epoch=1-step=8.ckpt"


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("cli_models.py"), tmp_path / "my_models.py")
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    monkeypatch.chdir(tmp_path)
    # The command extends the path, and seeding sets these variables.
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield tmp_path
    sys.modules.pop("my_models", None)


def run(*args):
    """Run the command, and return what the Report callback saw."""
    assert main(args) == 0
    return torch.load("report.pt")


def printed_config(capsys, *args):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main(["fit", *args, "--print_config"])
    assert stop.value.code == 0
    return yaml.safe_load(capsys.readouterr().out)


def refusal(capsys, *args):
    """Run a command that must fail, and return its message."""
    capsys.readouterr()
    assert main(args) == 2
    message = capsys.readouterr().err.partition("lightning-wse: error: ")[2]
    assert 0 < len(message.splitlines()) <= 4, message
    return message
