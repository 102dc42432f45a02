"""What earlier releases stored still opens. The fixtures are never regenerated."""

import shutil
from pathlib import Path

import pytest
import torch

from lightning_wse.cli import main
from lightning_wse.formats import load_mdl
from lightning_wse.models import LanguageModel

V1 = Path(__file__).parent / "v1"


@pytest.fixture(autouse=True)
def folder_with_data(tmp_path, monkeypatch):
    shutil.copytree(V1.parents[1] / "data" / "format_v1", tmp_path / "data")
    monkeypatch.chdir(tmp_path)


def fit(folder, *options):
    saving = ["--trainer.enable_checkpointing=true", f"--trainer.default_root_dir={folder}"]
    return main(["fit", str(V1 / "config.yaml"), "--trainer.max_steps=4", *saving, *options])


def final_weights(folder):
    [path] = Path(folder).glob("checkpoints/*step=4.ckpt")
    return torch.load(path, weights_only=True)["state_dict"]


def test_a_version_1_run_resumes_to_the_weights_of_an_unbroken_one():
    assert fit("unbroken") == 0
    assert fit("resumed", f"--ckpt_path={V1 / 'step-2.ckpt'}") == 0
    torch.testing.assert_close(final_weights("resumed"), final_weights("unbroken"), rtol=1e-4, atol=2e-5)


def test_a_version_1_checkpoint_rebuilds_its_model():
    module = LanguageModel.load_from_checkpoint(V1 / "step-2.ckpt", weights_only=True)
    torch.testing.assert_close(module.state_dict(), torch.load(V1 / "step-2.ckpt", weights_only=True)["state_dict"])


def test_a_data_position_from_a_later_release_is_refused(capsys):
    checkpoint = torch.load(V1 / "step-2.ckpt", weights_only=True)
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"][0]["version"] = 2
    torch.save(checkpoint, "later.ckpt")
    assert fit("refused", "--ckpt_path=later.ckpt") == 2
    assert "format version 2, and this release reads version 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "weights"),
    [
        ("native", lambda: torch.load("out/checkpoints/phase-2.ckpt", weights_only=True)["state_dict"]),
        ("modelzoo", lambda: load_mdl("out/checkpoint_4.mdl")["model"]),
    ],
)
def test_a_version_1_folder_goes_on_with_its_second_phase(kind, weights, capsys):
    command = ["fit", str(V1 / "phases" / kind / "recipe.yaml")]
    assert main(command) == 0
    unbroken = weights()
    shutil.move("out", "unbroken")
    shutil.copytree(V1 / "phases" / kind / "out", "out")
    assert main(command) == 0
    assert "finished earlier, so it is skipped." in capsys.readouterr().err
    torch.testing.assert_close(weights(), unbroken, rtol=1e-4, atol=2e-5)
