"""A Model Zoo file that is a list of trainers."""

import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from zoo_files import GONE, events, folder, run, saved, values, write, write_tokens  # noqa: F401

from lightning_wse._lock import holding

CSX = {"init.backend": {"backend_type": "CSX"}}
CONSTANT = {"init.schedulers": [{"ConstantLR": {"learning_rate": 0.005}}]}

pytestmark = pytest.mark.usefixtures("folder")


def loading(states, *others):
    return {"init.callbacks": [{"LoadCheckpointStates": {"load_checkpoint_states": states}}, *others]}


def assert_same_state(left, right):
    torch.testing.assert_close(left["model"], right["model"], rtol=0, atol=0)
    torch.testing.assert_close(left["optimizer"]["state"], right["optimizer"]["state"], rtol=0, atol=0)


@pytest.mark.slow
def test_cosine_then_constant_is_one_run_with_a_rate_that_changes():
    half = {"init.precision": {"fp16_type": "float16", "loss_scaling_factor": "dynamic", "steps_per_increase": 3}}
    half["init.precision"] |= {"initial_loss_scale": 64, "log_loss_scale": True}
    second = CONSTANT | loading("model,grad_scaler,optimizer,global_step") | {"fit.train_dataloader.batch_size": 2}
    run("fit", write(CSX | half, CSX | half | second))
    cosine = [0.002 + 0.018 * (1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)]
    assert events()["lr/0"] == [(step, pytest.approx(rate)) for step, rate in enumerate(cosine + [0.005] * 4, 1)]
    assert values("loss_scale") == [64] * 4 + [128] * 4
    state = saved(8)
    assert state["dataloader"]["samples_streamed"] == 4 * 2
    assert state["optimizer"]["state"][0]["beta1_power"] == pytest.approx(0.9**9)


@pytest.mark.parametrize("backend", [{"backend_type": "CPU"}, {"backend_type": "CSX", "memoryx": "disk"}])
@pytest.mark.slow_after_first
def test_weights_and_moments_stay_where_they_are(backend):
    phase = {"init.backend": backend, "init.callbacks": [{"mine.Addresses": {}}], "init.checkpoint": GONE}
    run("fit", write(phase, phase | CONSTANT))
    first, second = sys.modules["mine"].addresses
    assert first == second
    assert sorted(path.name for path in Path("model_dir").glob("*.mdl")) == ["checkpoint_4.mdl", "checkpoint_8.mdl"]


@pytest.mark.slow
def test_two_equal_phases_train_as_one_long_one():
    quiet = {"init.model.dropout_rate": 0.1, "init.loop": {"num_steps": 4, "eval_frequency": None}}
    run("fit", write(quiet, quiet))
    run("fit", write(quiet | {"init.loop.num_steps": 8}), "-o", "whole")
    assert events()["loss"] == events("whole")["loss"]
    assert_same_state(saved(8), saved(8, "whole"))


@pytest.mark.parametrize(
    ("stop", "states"), [("crash at 5", "all"), ("crash at 8", "model,global_step"), ("signal at 7", "all")]
)
@pytest.mark.slow_after_first
def test_a_rerun_skips_what_is_finished_and_resumes_exactly(monkeypatch, capsys, stop, states):
    write_tokens("other", seed=5)
    second = CSX | CONSTANT | loading(states, {"mine.Stop": {}}) | {"fit.train_dataloader.data_dir": "other"}
    run("fit", write(CSX, second), "-o", "whole")
    monkeypatch.setenv("STOP", stop)
    with pytest.raises(RuntimeError if "crash" in stop else SystemExit):
        run("fit", "params.yaml")
    monkeypatch.delenv("STOP")
    capsys.readouterr()
    run("fit", "params.yaml")
    assert "phase 1" in capsys.readouterr().err.splitlines()[0]
    assert_same_state(saved(8), saved(8, "whole"))
    for tag in ("loss", "validate_0/loss"):
        assert dict(events()[tag]) == dict(events("whole")[tag])
    before = events()
    run("fit", "params.yaml")
    assert events() == before


@pytest.mark.slow
def test_a_higher_limit_continues_a_finished_run():
    run("fit", write({"init.loop": {"max_steps": 6}}), "-o", "whole")
    run("fit", "params.yaml", "--max_steps", 3)
    run("fit", "params.yaml")
    assert events()["loss"] == events("whole")["loss"]


@pytest.mark.slow
def test_a_phase_that_names_no_checkpoint_or_another_folder_starts_afresh():
    run("fit", write({}, {"fit.ckpt_path": None}, {"init.model_dir": "third"}))
    assert values("loss") == values("loss", "third") * 2


@pytest.mark.slow
def test_a_phase_starts_from_a_checkpoint_that_an_earlier_one_saves():
    run("fit", write({}, {"fit.ckpt_path": "model_dir/checkpoint_2.mdl", "init.model_dir": "second"}))
    assert events("second")["loss"][:2] == events()["loss"][2:]


@pytest.mark.slow
def test_the_converted_file_and_the_saved_ones_run_again():
    run("fit", write({}, CONSTANT | {"fit.train_dataloader.batch_size": 2}))
    run("config", "convert", "params.yaml", "-o", "native.yaml")
    shutil.copy("model_dir/cerebras_logs/latest/trainer_params.yaml", "resolved.yaml")
    shutil.copy(min(Path("model_dir").glob("2*/trainer_params.yaml")), "first.yaml")
    for name in ("native", "resolved"):
        run("fit", f"{name}.yaml", f"--model.model_dir={name}")
        assert events(name)["loss"] == events()["loss"]
    run("fit", "first.yaml", "-o", "first")
    assert events("first")["loss"] == events()["loss"][:4]


@pytest.mark.slow
def test_a_second_live_run_is_refused():
    Path("model_dir").mkdir()
    with holding(Path("model_dir")):
        other = subprocess.run([sys.executable, "-m", "lightning_wse", "fit", write()], capture_output=True, text=True)
    assert other.returncode == 2
    assert "model_dir" in other.stderr
    assert "Traceback" not in other.stderr
    assert not list(Path("model_dir").glob("*.mdl"))
