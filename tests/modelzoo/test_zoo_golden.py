"""The command against runs of the real Model Zoo trainer."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from zoo_files import events, run, saved

from lightning_wse.formats import load_mdl

DENSE = ["llama", "gpt2", "gpt3_mup", "mixtral", "btlm"]


@pytest.fixture
def golden(shared, tmp_path, monkeypatch):
    def fit(name, *flags, backend="CPU"):
        source = shared / "golden" / "runs" / name
        monkeypatch.chdir(tmp_path)
        Path("data").symlink_to(source / "data")
        text = (source / "params.yaml").read_text()
        Path("params.yaml").write_text(text.replace("backend_type: CPU", f"backend_type: {backend}"))
        run("fit", "--config", "params.yaml", "--checkpoint_path", source / "checkpoint_0.mdl", *flags)
        return json.loads((source / "expected.json").read_text()), events()

    return fit


def assert_steps(found, steps):
    def column(tag):
        return [value for _, value in found[tag][: len(steps)]]

    assert [step for step, _ in found["loss"][: len(steps)]] == [each["step"] for each in steps]
    assert column("loss") == pytest.approx([each["loss"] for each in steps], abs=2e-5)
    assert column("model_wise_grad_norm") == pytest.approx([each["grad_norm"] for each in steps], rel=1e-4)
    assert column("model_wise_params_norm") == pytest.approx([each["param_norm"] for each in steps], rel=1e-5)
    for group in range(len(steps[0]["lr"])):
        assert column(f"lr/{group}") == pytest.approx([each["lr"][group] for each in steps], rel=1e-5)
    for layer in range(2):
        expected = [each["layer_grad_norms"][layer] for each in steps]
        assert column(f"per_layer_grad_norm/layer_{layer}") == pytest.approx(expected, rel=1e-4)


def assert_evals(found, evals):
    for index, each in enumerate(evals):
        assert found["validate_0/loss"][index] == (each["step"], pytest.approx(each["loss"], abs=2e-5))
        assert found["validate_0/eval/lm_perplexity"][index][1] == pytest.approx(each["perplexity"], rel=2e-5)
        assert found["validate_0/eval/accuracy"][index][1] == pytest.approx(each["accuracy"], abs=1e-6)


@pytest.mark.parametrize("backend", [pytest.param("CPU", marks=pytest.mark.slow), "CSX"])
@pytest.mark.parametrize("name", [*DENSE, "gpt2_sparse"])
def test_whole_run(golden, shared, name, backend):
    expected, found = golden(name, backend=backend)
    assert len(found["loss"]) == 20
    assert_steps(found, expected["steps"])
    assert_evals(found, expected["evals"])
    assert set(found) == set(expected["logged_metric_names"])
    assert {path.name for path in Path("model_dir").glob("*.mdl")} == set(expected["checkpoints"])
    for tag in expected["steps"][0].get("other", ()):
        theirs = [each["other"][tag] for each in expected["steps"]]
        assert [value for _, value in found[tag]] == pytest.approx(theirs, rel=1e-4)
    if name == "llama":
        theirs = load_mdl(shared / "golden/runs/llama/checkpoint_20.mdl")
        torch.testing.assert_close(saved(20)["model"], theirs["model"], rtol=0, atol=2e-5)


def test_accumulation_counts_optimizer_steps_and_keeps_the_validation_loss_whole(golden):
    expected, found = golden("llama_grad_accum", "--max_steps", 20)
    # The real trainer also logs this norm between two updates, where it replaces the last step's.
    norms = [found["model_wise_params_norm"][0][1], *(each["param_norm"] for each in expected["steps"])]
    assert_steps(found, [each | {"param_norm": norm} for each, norm in zip(expected["steps"], norms, strict=False)])
    assert_evals(found, [each | {"loss": 2 * each["loss"]} for each in expected["evals"]])


def test_data_carries_on_after_a_validation(golden):
    expected, found = golden("llama_mid_run_eval")
    assert_steps(found, expected["steps"][:8])
    assert_evals(found, expected["evals"][:1])
    assert [step for step, _ in found["validate_0/loss"]] == [each["step"] for each in expected["evals"]]
    assert saved(20)["dataloader"]["samples_streamed"] == 20 * 8


def test_two_phases_with_the_new_schedule_from_the_first_step(golden, shared):
    expected, found = golden("two_phase", backend="CSX")
    steps = expected["steps"]
    assert_steps(found, [*steps[:10], steps[10] | {"lr": [0.001, 0.001]}])
    assert_evals(found, expected["evals"][:1])
    listing = (shared / "golden/runs/two_phase/model_dir_listing.txt").read_text()
    theirs = {re.sub(r"<phase\d_start>|\d{6}", "*", line.split()[0].rstrip("/")) for line in listing.splitlines()}
    absent = {pattern for pattern in theirs if "<" not in pattern and not any(Path().glob(pattern))}
    assert {Path(pattern).name for pattern in absent} == {"env_vars.txt", "track.json", "cs_events"}


@pytest.mark.slow
def test_two_phases_that_carry_only_the_weights(golden):
    expected, found = golden("two_phase_weights_only")
    assert_steps(found, expected["steps"])
    assert_evals(found, expected["evals"])


def test_the_real_trainers_checkpoint_resumes(golden, shared, tmp_path):
    """The first run finds it in `model_dir`, as after a move from a cluster."""
    expected, _ = golden("llama", "--max_steps", 1, "-o", "other")
    Path("model_dir").mkdir()
    shutil.copy(shared / "golden/runs/llama/checkpoint_20.mdl", "model_dir")
    run("fit", "params.yaml", "--max_steps", 21)
    state = saved(21)
    assert state["dataloader"]["samples_streamed"] == 21 * 8
    assert events()["lr/0"] == [(21, pytest.approx(expected["steps"][-1]["lr"][0], rel=0.1))]
