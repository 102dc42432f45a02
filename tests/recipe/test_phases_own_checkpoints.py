"""What a module that keeps its own checkpoints is told, and when it is run."""

import json
from pathlib import Path

import yaml
from phase_workspace import assert_identical, command, fit, refusal, workspace, write  # noqa: F401

KEEPER = {"class_path": "phase_models.Keeper", "init_args": {"model_dir": "kept"}}
SETTINGS = {"model": KEEPER, "optimizer": None}


def test_each_phase_follows_the_last_and_a_rerun_goes_on(capsys):
    write({}, {}, **SETTINGS)
    first, second = fit("--ckpt_path=start.mdl")
    identity = first["begun"]["identity"]
    told = {"restart": False, "must_save": True, "command": "fit"}
    assert first["begun"].items() >= (told | {"state": None, "checkpoint": None, "ckpt_path": "start.mdl"}).items()
    handed = {"state": f"state of {identity}", "checkpoint": str(Path(f"kept/{identity}.mdl").absolute())}
    assert second["begun"].items() >= (told | handed).items()
    assert "ckpt_path" not in second["begun"]
    assert len(yaml.safe_load(second["begun"]["config"])["phases"]) == 2
    assert second["addresses_at_start"]["stem.weight"] == first["addresses_at_end"]["stem.weight"]
    assert_identical(second["start"], first["end"])
    assert not Path("out").exists()

    [longer] = fit("--phases.2.model.steps=3")
    expected = handed | {"identity": second["begun"]["identity"], "restart": True, "state": None}
    assert longer["begun"].items() >= expected.items()
    assert "phase 1: model.init_args.steps" in refusal(capsys, "fit", "recipe.yaml", "--model.steps=3")


def test_one_phase_has_a_record_and_another_model_is_a_new_phase():
    write(**SETTINGS)
    [first] = fit()
    assert not first["begun"]["must_save"]
    assert json.loads(Path("kept/phases.json").read_text())["phases"]["1"]["finished"]
    assert fit() == []
    [wider] = fit("--model.width=9")
    assert not wider["begun"]["restart"]
    assert wider["begun"]["identity"] != first["begun"]["identity"]


def test_validation_takes_every_phase_and_keeps_no_record():
    write({}, {}, trainer={"limit_val_batches": 1}, **SETTINGS)
    seen = command("validate_all", "recipe.yaml")
    assert [(each["stage"], each["begun"]["command"]) for each in seen] == [("validate", "validate_all")] * 2
    assert not Path("kept").exists()
