"""The steps in docs/migrating.md."""

import inspect
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from harness import Task, batches, make_trainer, train
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from parity import group_of_one
from torch.distributed.fsdp import FullyShardedDataParallel
from zoo import Matrices

PAGE = Path(__file__).parents[2] / "docs" / "migrating.md"


@pytest.mark.parametrize("strategy", [DeepSpeedStrategy, FSDPStrategy])
def test_the_page_covers_every_argument(strategy):
    section = PAGE.read_text().split(f"## From `{strategy.__name__}`")[1].split("\n## ")[0]
    first_column = " ".join(re.findall(r"^\|([^|]*)", section, re.MULTILINE))
    assert set(inspect.signature(strategy).parameters) - {"kwargs"} <= set(re.findall(r"`(\w+)", first_column))


class FSDPOnCPU(FSDPStrategy):
    """Lightning's own asks for a GPU."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=self.root_device, use_orig_params=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_a_checkpoint_of_fsdp_resumes(kind, tmp_path, monkeypatch):
    def build():
        return Task(Matrices)

    saved = tmp_path / "fsdp.ckpt"
    with group_of_one():
        options = {"strategy": FSDPOnCPU(state_dict_type=kind), "use_distributed_sampler": False}
        train("plain", build, born=False, **options).trainer.save_checkpoint(saved)
    if kind == "sharded":
        monkeypatch.setattr(sys, "argv", ["", str(saved), "--output_file", str(tmp_path / "whole.ckpt")])
        runpy.run_module("lightning.pytorch.utilities.consolidate_checkpoint", run_name="__main__")
        saved = tmp_path / "whole.ckpt"
    resumed = build()
    make_trainer("disk", max_epochs=2).fit(resumed, batches(), ckpt_path=saved)
    torch.testing.assert_close(resumed.state_dict(), train("plain", build, max_epochs=2).state_dict())
