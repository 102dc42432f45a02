"""A Model Zoo file that is edited between two runs in one folder."""

from pathlib import Path

import pytest
import torch
from zoo_files import VAL, events, folder, refusal, run, saved, values, write  # noqa: F401

pytestmark = pytest.mark.usefixtures("folder")

WEIGHTS_ONLY = {"init.callbacks": [{"LoadCheckpointStates": {"load_checkpoint_states": "model"}}]}
LORA = {"Lora": {"lora_params": {"r": 2, "target_modules": ["Linear"]}}}


def steps():
    return [step for step, _ in events()["loss"]]


@pytest.mark.parametrize("edit", [{"init.optimizer.AdamW.weight_decay": 0.2}, {"fit.train_dataloader.batch_size": 2}])
@pytest.mark.slow_after_first
def test_a_phase_that_another_has_built_on_cannot_be_edited(capsys, edit):
    run("fit", write({}, {}))
    message = refusal(capsys, "fit", write(edit, {}))
    assert "phase 1" in message
    assert next(iter(edit)).rpartition(".")[2] in message
    assert steps() == [*range(1, 9)]


@pytest.mark.slow
def test_an_edit_to_validation_or_saving_trains_nothing(capsys):
    run("fit", write({}, {}))
    edit = {"init.loop.eval_steps": 2, "init.checkpoint.steps": 1, "fit.val_dataloader.batch_size": 2}
    run("fit", write(edit, edit))
    assert steps() == [*range(1, 9)]
    assert "trainer.init.checkpoint.steps" in capsys.readouterr().err


@pytest.mark.slow_after_first
@pytest.mark.parametrize("edit", [{"fit.train_dataloader.batch_size": 2}, {"init.loop.grad_accum_steps": 2}])
def test_an_edited_finished_run_takes_its_steps_again_from_the_newest_checkpoint(capsys, edit):
    run("fit", write())
    run("fit", write(edit))
    assert steps() == [*range(1, 9)]
    assert f"trainer.{next(iter(edit))} changed since this phase finished" in capsys.readouterr().err


@pytest.mark.slow
def test_an_edited_last_phase_starts_from_the_one_before():
    edit = {"fit.train_dataloader.batch_size": 2}
    run("fit", write({}, {}))
    run("fit", write({}, edit))
    run("fit", "params.yaml", "-o", "whole")
    assert values("loss")[8:] == values("loss", "whole")[4:]


def test_autoloading_turned_off_starts_a_finished_run_afresh():
    run("fit", write())
    run("fit", write({"init.checkpoint.autoload_last_checkpoint": False}))
    assert values("loss")[4:] == values("loss")[:4]


@pytest.mark.slow
def test_adding_lora_or_a_filter_is_a_new_run():
    run("fit", write())
    loose = {"init.checkpoint.disable_strict_checkpoint_loading": True}
    run("fit", write(loose | {"init.callbacks": [*WEIGHTS_ONLY["init.callbacks"], LORA]}))
    assert steps() == [1, 2, 3, 4] * 2


@pytest.mark.slow
def test_a_rerun_need_not_repeat_what_the_run_started_from(monkeypatch):
    run("fit", write(), "-o", "base")
    start = ["--checkpoint_path", "base/checkpoint_4.mdl", "--load_checkpoint_states", "model"]
    run("fit", write({"init.callbacks": [{"mine.Stop": {}}]}), *start, "-o", "whole")
    monkeypatch.setenv("STOP", "crash at 3")
    with pytest.raises(RuntimeError):
        run("fit", "params.yaml", *start)
    monkeypatch.delenv("STOP")
    run("fit", "params.yaml")
    torch.testing.assert_close(saved(4)["model"], saved(4, "whole")["model"], rtol=0, atol=0)
    before = events()
    run("fit", "params.yaml", *start)
    assert events() == before


@pytest.mark.slow
def test_validate_takes_the_last_phase_although_it_counted_from_zero():
    both = {"validate.val_dataloader": VAL}
    run("fit", write(both, both | WEIGHTS_ONLY | {"init.loop.num_steps": 3}))
    run("validate", "params.yaml")
    assert "checkpoint_3.mdl" in Path("model_dir/latest_run.log").read_text()


def test_a_count_may_have_an_exponent():
    path = Path(write())
    path.write_text(path.read_text().replace("num_steps: 4", "num_steps: 3e0"))
    run("fit", path)
    assert steps() == [1, 2, 3]
