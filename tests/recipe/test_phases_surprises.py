"""Where a change of phase could quietly do something other than what the recipe says."""

from pathlib import Path

import phase_models
import pytest
import torch
from phase_workspace import assert_identical, fit, refusal, workspace, write  # noqa: F401

TUNED = {"model": {"class_path": "phase_models.TunedNet"}, "optimizer": None}


def test_a_phase_of_epochs_sees_every_sample(capsys):
    write({}, {"trainer": {"max_steps": -1, "max_epochs": 1}}, trainer={"strategy": "wse"})
    _, second = fit()
    assert len(torch.cat([inputs for inputs, _ in second["batches"]]).unique(dim=0)) == 20
    assert "max_epochs counts whole passes" in capsys.readouterr().err


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("strategy", "second", "reason"),
    [("auto", {}, "only `strategy: wse`"), ("wse", {"data.batch_size": 2}, "batches differ"), ("wse", {}, None)],
)
def test_a_place_in_the_data_is_never_dropped_silently(capsys, strategy, second, reason):
    write({}, second, trainer={"strategy": strategy})
    fit()
    said = capsys.readouterr().err
    assert reason in said if reason else "begins a new one" not in said


def test_a_finished_pass_needs_no_notice(capsys):
    write({}, {"data.batch_size": 2}, trainer={"max_steps": 5})
    fit()
    assert "begins a new one" not in capsys.readouterr().err


def test_a_carried_step_that_leaves_nothing_to_do_is_named(capsys):
    write({}, {"carry": ["model", "global_step"]})
    fit()
    assert "phase 2: trainer.max_steps: it is 3" in capsys.readouterr().err


def test_a_rate_that_the_optimizer_refuses_is_found_before_the_first_phase(capsys):
    write({}, {"model.rate": -1.0}, **TUNED)
    assert "phase 2: model: configure_optimizers: Invalid learning rate" in refusal(capsys)


def test_a_wrapper_that_renames_every_weight_is_refused(capsys):
    write({}, {"model.wrapped": True}, **TUNED)
    assert "no weight of phase 1 has the name and shape" in refusal(capsys)


@pytest.mark.parametrize("override", [{"model.options": {"b": {"y": 3}}}, {"model": {"options": {"b": {"y": 3}}}}])
def test_a_mapping_among_the_arguments_is_merged(override):
    model = TUNED["model"] | {"init_args": {"options": {"a": 1, "b": {"x": 2, "y": 2}}}}
    write({}, override, **TUNED | {"model": model})
    assert fit()[1]["hparams"]["options"] == {"a": 1, "b": {"x": 2, "y": 3}}


def test_the_module_gets_its_own_entries_back():
    write({}, {}, {}, **TUNED)
    assert [each["hparams"].get("generation") for each in fit()] == [None, 1, 2]


@pytest.mark.slow
def test_an_interrupted_phase_resumes_without_the_checkpoint_that_it_began_with():
    saver = {"class_path": "ModelCheckpoint", "init_args": {"every_n_train_steps": 1}}
    write({}, {"trainer.callbacks+": [saver], "trainer.enable_checkpointing": True}, trainer={"strategy": "wse"})
    expected = fit("--trainer.default_root_dir=whole")[1]["end"]
    phase_models.STOP["batch", 5] = "fail"
    with pytest.raises(RuntimeError, match="stopped by the test"):
        fit()
    Path("out/checkpoints/phase-1.ckpt").unlink()
    assert_identical(fit()[0]["end"], expected)
