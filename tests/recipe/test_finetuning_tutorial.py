"""docs/finetuning.md, with its recipes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoConfig

from lightning_wse.cli import main

ROOT = Path(__file__).parents[2]
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("recipe", ["finetune", "finetune_lora", "longer_context"])
def test_each_recipe_is_valid(hub, tmp_path, monkeypatch, recipe):
    hub(NAME)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert main(["config", "validate", str(ROOT / f"recipes/{recipe}.yaml")]) == 0


@pytest.mark.slow
def test_it_runs_as_written(hub, tmp_path):
    hub(NAME)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path}
    printed = ""
    for kind, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/finetuning.md").read_text(), re.DOTALL):
        command = [sys.executable, "-c", code] if kind == "python" else ["sh", "-ec", code]
        printed += subprocess.run(
            command, cwd=tmp_path, env=environment, check=True, text=True, stdout=subprocess.PIPE
        ).stdout
    assert printed.count('{"animal": "rabbits", "count": 120}') == 2
    config = AutoConfig.from_pretrained(tmp_path / "runs/longer_context/model")
    assert (config.max_position_embeddings, config.rope_parameters["factor"]) == (16384, 2)
