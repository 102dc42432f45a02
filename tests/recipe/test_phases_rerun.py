"""The same command again goes on from where the run stopped, and the logs show one run."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import phase_models
import pytest
import torch
import yaml
from phase_workspace import BASE, assert_identical, command, fit, refusal, workspace, write  # noqa: F401
from ranks import launch, on_ranks, rank
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from lightning_wse._lock import holding

EVERY_OTHER_STEP = {
    "class_path": "lightning.pytorch.callbacks.ModelCheckpoint",
    "init_args": {"every_n_train_steps": 2},
}
SAVING = {"logger": True, "enable_checkpointing": True, "callbacks": [*BASE["trainer"]["callbacks"], EVERY_OTHER_STEP]}
SECOND = {"name": "tune", "data.batch_size": 5, "optimizer.lr": 0.02, "trainer.max_steps": 6}


def curve(folder="out"):
    """As TensorBoard's own reader shows it."""
    [version] = Path(folder, "lightning_logs").iterdir()
    reader = EventAccumulator(str(version), {"tensors": 0})
    reader.Reload()
    return [(each.step, each.tensor_proto.float_val[0]) for each in reader.Tensors("loss")]


def final_weights(folder):
    return torch.load(f"{folder}/checkpoints/phase-2.ckpt", weights_only=True)["state_dict"]


def _fit_until(where, stop, *options):
    os.chdir(where)
    phase_models.STOP.update(stop)
    fit(*options)


@pytest.mark.slow
def test_a_killed_run_ends_as_an_unbroken_one_does():
    """Before the second phase's first checkpoint, after it, and between its last step and its end."""
    write({}, SECOND, trainer=SAVING)
    fit("--trainer.default_root_dir=unbroken")
    for stop in [("batch", 4), ("batch", 6), ("end", 9)]:
        assert launch(_fit_until, Path.cwd(), {stop: signal.SIGKILL}, ranks=1)[0] == [-signal.SIGKILL]
    [last] = fit()
    assert last["steps"] == []
    assert_identical(final_weights("out"), final_weights("unbroken"))
    assert curve() == curve("unbroken")
    assert [step for step, _ in curve()] == list(range(9))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("stop", "steps"), [(("batch", 5), [3, 4, 5]), (("end", 3), [0, 1, 2, 3, 4, 5])])
def test_sigterm_loses_no_step(stop, steps):
    write({}, SECOND)
    fit("--trainer.default_root_dir=unbroken")
    phase_models.STOP[stop] = signal.SIGTERM
    with pytest.raises(SystemExit):
        fit()
    [rest] = fit()
    assert rest["steps"] == steps
    assert_identical(final_weights("out"), final_weights("unbroken"))


def test_a_finished_run_is_skipped_extended_or_added_to_but_not_edited(capsys):
    write({}, SECOND)
    fit()
    assert fit("--trainer.log_every_n_steps=2") == []
    assert "phase 2 (tune): finished earlier, so it is skipped" in capsys.readouterr().err
    message = refusal(capsys, "fit", "recipe.yaml", "--phases.1.optimizer.lr=0.5")
    assert message.startswith("recipe.yaml: phase 1: optimizer.init_args.lr: this phase has finished with 0.01")

    shutil.move("out", "moved")
    write({}, SECOND | {"trainer.max_steps": 8}, {"command": "test"}, trainer={"default_root_dir": "moved"})
    longer, test = fit()
    assert longer["steps"] == [6, 7]
    assert_identical(test["end"], longer["end"])
    assert_identical(command("test", "recipe.yaml")[0]["end"], longer["end"])


def test_options_reach_every_phase_or_one_and_the_saved_config_runs_again(capsys):
    write({}, SECOND, trainer={"logger": True})
    options = ["--trainer.max_steps=2", "--phases.tune.optimizer.lr=0.03", "--phases.1.freeze=[stem.*]"]
    first, second = fit(*options)
    assert (first["rates"], second["rates"]) == ([0.01] * 2, [0.03] * 2)
    assert_identical(first["end"]["stem.weight"], first["start"]["stem.weight"])

    saved = "out/lightning_logs/version_0/config.yaml"
    capsys.readouterr()
    with pytest.raises(SystemExit):
        fit(*options, "--print_config")
    assert yaml.safe_load(capsys.readouterr().out) == yaml.safe_load(Path(saved).read_text())
    assert_identical(command("fit", saved, "--trainer.default_root_dir=again")[-1]["end"], second["end"])


def test_a_folder_takes_one_run_at_a_time(capsys):
    write({}, {})
    with holding(Path("out")), ThreadPoolExecutor(1) as another:
        assert "Another run is using" in another.submit(refusal, capsys).result()
    assert len(fit()) == 2


def _fit_on_rank(where, strategy, stop):
    os.chdir(where)
    phase_models.STOP.update(stop)
    seen = fit("--trainer.devices=2", f"--trainer.strategy={strategy}", f"--trainer.default_root_dir={strategy}")
    return rank(), len(seen)


@pytest.mark.slow
def test_two_ranks_match_ddp_across_a_change_of_phase_and_a_restart():
    write({"freeze": ["stem.*"]}, SECOND, trainer=SAVING)
    assert on_ranks(_fit_on_rank, Path.cwd(), "ddp", {}) == [(0, 2), (1, 2)]
    assert all(launch(_fit_on_rank, Path.cwd(), "wse", {("batch", 6): "fail"})[0])
    assert on_ranks(_fit_on_rank, Path.cwd(), "wse", {}) == [(0, 1), (1, 1)]
    assert_identical(final_weights("wse"), final_weights("ddp"))
