"""Flags, the validating commands, and the legacy form."""

import json
import os
from pathlib import Path

import pytest
import yaml
from ranks import on_ranks
from zoo_files import GONE, TRAINER, VAL, edited, events, folder, refusal, run, save, saved, values, write  # noqa: F401

VALIDATING = {
    "validate": {"val_dataloader": VAL},
    "validate_all": {"val_dataloaders": [VAL, VAL | {"data_dir": "train"}]},
}
LEGACY = {
    "model": TRAINER["init"]["model"],
    "train_input": TRAINER["fit"]["train_dataloader"] | {"micro_batch_size": "auto"},
    "eval_input": VAL,
    "optimizer": {
        "optimizer_type": "adamw",
        "weight_decay": 0.1,
        "max_gradient_norm": 0.5,
        "learning_rate": [
            {"scheduler": "Linear", "initial_learning_rate": 0.0, "end_learning_rate": 0.02, "total_iters": 2},
            {"scheduler": "Constant", "learning_rate": 0.01},
        ],
    },
    "runconfig": {
        "max_steps": 4,
        "eval_steps": 1,
        "checkpoint_steps": 1,
        "max_checkpoints": 2,
        "seed": 1,
        "mode": "eval",
    },
}

pytestmark = pytest.mark.usefixtures("folder")


def names(model_dir="model_dir"):
    return sorted(path.name for path in Path(model_dir).glob("*.mdl"))


@pytest.mark.slow
def test_validation_of_saved_checkpoints_gives_what_the_fit_logged():
    run("fit", write(VALIDATING | {"init.loop.eval_frequency": 2}))
    during = events()["validate_0/loss"]
    assert [step for step, _ in during] == [2, 4]
    run("validate", "params.yaml")
    run("validate_all", "params.yaml")
    assert events()["validate_0/loss"][2:] == [during[1], *during]
    assert len(events()["validate_1/loss"]) == 2
    run("validate", "params.yaml", "--checkpoint_path", "model_dir/checkpoint_2.mdl", "-o", "one")
    assert events("one")["validate_0/loss"] == during[:1]
    run("validate_all", "params.yaml", "--ckpt_paths", "model_dir/*_4.mdl", "-o", "flag")
    assert events("flag")["validate_0/loss"] == during[1:]
    run("validate_all", write(VALIDATING | {"validate_all.ckpt_paths": "model_dir/check*.mdl"}), "-o", "globbed")
    assert events("globbed")["validate_0/loss"] == during


@pytest.mark.slow
def test_flags_override_every_phase_and_a_checkpoint_starts_only_the_first():
    run("fit", write(), "-o", "base")
    flags = ["--checkpoint_path", "base/checkpoint_4.mdl", "--load_checkpoint_states", "model"]
    flags += ["--trainer.init.loop.num_steps=1", "--trainer.fit.train_dataloader.batch_size", 2, "--model_dir", "out"]
    run("fit", write({}, {}), *flags)
    assert names("out") == ["checkpoint_1.mdl", "checkpoint_2.mdl"]
    assert saved(2, "out")["dataloader"]["samples_streamed"] == 4
    assert values("model_wise_params_norm", "out")[0] > values("model_wise_params_norm", "base")[0] + 0.01


def test_cluster_settings_are_named_in_one_notice():
    phase = {"init.backend": {"backend_type": "CSX", "compile_dir": "x"}, "init.loop.num_steps": 1}
    later = {"init.callbacks": [{"GlobalFlags": {"csx.debug.compile_crd_memory_gi": 1}}]}
    run("fit", write(phase, phase | later), "--num_csx", 4, "--job_labels", "a=b", "--mount_dirs", "/x", "/y")
    logs = "".join(path.read_text() for path in Path("model_dir").glob("2*/run.log"))
    (notice,) = [line for line in logs.splitlines() if "no effect" in line]
    for name in ("compile_dir", "job_labels", "mount_dirs", "compile_crd_memory_gi"):
        assert name in notice


@pytest.mark.parametrize("args", [("fit", "--compile_only"), ("fit", "--validate_only"), ("config", "validate")])
def test_checking_needs_no_data_and_writes_nothing(capsys, args):
    run(*args, write({"fit.train_dataloader.data_dir": "absent"}))
    assert "Parameters" in (printed := capsys.readouterr().out) or "is valid" in printed
    assert not Path("model_dir").exists()


def test_a_users_callback_gets_its_arguments_and_a_default_can_be_removed():
    run("fit", write({"init.loop.num_steps": 1}), "-o", "plain")
    callbacks = [{"mine.Scaled": {"factor": 2}}, {"computenorm": None}]
    run("fit", write({"init.loop.num_steps": 1, "init.callbacks": callbacks}))
    assert values("loss") == [2 * values("loss", "plain")[0]]
    assert "model_wise_grad_norm" in events("plain").keys() - events().keys()


def test_a_legacy_file_trains_as_its_trainer_form(capsys):
    schedulers = [
        {"LinearLR": {"initial_learning_rate": 0.0, "end_learning_rate": 0.02, "total_iters": 2}},
        {"ConstantLR": {"learning_rate": 0.01}},
    ]
    modern = {"init.schedulers": {"SequentialLR": {"schedulers": schedulers}}, "init.backend": GONE}
    run("fit", write(modern | {"init.precision": {"enabled": False, "max_gradient_norm": 0.5}}), "-o", "modern")
    run("fit", save(LEGACY, "legacy.yaml"))
    assert values("lr/0") == pytest.approx([0, 0.01, 0.01, 0.01])
    for tag in ("loss", "validate_0/loss"):
        assert events()[tag] == events("modern")[tag]
    assert names() == ["checkpoint_3.mdl", "checkpoint_4.mdl"]
    run("validate_all", "legacy.yaml")
    assert [step for step, _ in events()["validate_0/loss"]] == [4, 3, 4]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"runconfig.max_stepz": 1}, "runconfig.max_stepz: unknown key. Did you mean 'max_steps'?"),
        ({"runconfig.max_steps": "many"}, "runconfig.max_steps: expected int or null, got many"),
        ({"optimizer.max_gradient_norm": []}, "optimizer.max_gradient_norm: expected float or null"),
        ({"train_input.data_dir": "absent"}, "train_input: data_dir "),
        ({"optimizer.optimizer_type": GONE}, "optimizer.optimizer_type: this key is required."),
    ],
)
def test_a_mistake_in_a_legacy_file_is_named_in_its_own_keys(capsys, changes, message):
    assert refusal(capsys, "fit", save(edited(LEGACY, changes))).startswith(f"params.yaml: {message}")


def test_a_runconfig_beside_the_trainers_reaches_each(capsys):
    save({"trainer": [{"trainer": TRAINER}] * 2, "runconfig": {"seed": 9}})
    run("config", "convert", "params.yaml")
    native = yaml.safe_load(capsys.readouterr().out)
    assert [each["model"]["init_args"]["seed"] for each in (native, native["phases"][1])] == [9, 9]


def test_convert_names_what_it_leaves_out(capsys):
    same, other = {"val_dataloader": VAL}, {"val_dataloaders": [VAL | {"batch_size": 2}]}
    run("config", "convert", write({"validate": same, "validate_all": other}))
    assert "leaves out trainer.validate_all.val_dataloaders." in capsys.readouterr().err


def test_a_file_as_an_editor_saves_it_reads_as_a_clean_one(capsys):
    run("config", "convert", write({"init.optimizer.AdamW.eps": 0.00001}))
    clean = capsys.readouterr().out
    text = Path("params.yaml").read_text().replace("1.0e-05", "1e-05").replace("seed: 1", "seed: 2\n    seed: 1")
    text = text.replace("train_dataloader:", "train_dataloader:\n      <<: {batch_size: 99}")
    Path("params.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    run("config", "convert", "params.yaml")
    printed = capsys.readouterr()
    assert yaml.safe_load(printed.out) == yaml.safe_load(clean)
    assert "the key 'seed' appears twice" in printed.err


def test_the_plan_of_a_frozen_model_counts_only_what_trains(capsys):
    run("plan", write({}, {"init.callbacks": [{"Lora": {"lora_params": {"r": 2}}}], "fit.ckpt_path": None}), "--json")
    whole, lora = json.loads(capsys.readouterr().out)["phases"]
    assert lora["parameters"] - lora["trainable_parameters"] == whole["parameters"]
    assert lora["memoryx_bytes"] == pytest.approx(4 * whole["parameters"] + 16 * lora["trainable_parameters"], rel=0.02)


def _fit_on_rank(where):
    os.chdir(where)
    run("fit", "params.yaml", "--trainer.devices=2")


@pytest.mark.slow
def test_two_ranks_share_each_batch(folder):  # noqa: F811
    phase = {f"init.model.{kind}dropout_rate": 0.0 for kind in ("", "embedding_", "attention_")}
    phase |= {"init.backend.backend_type": "CSX", "init.optimizer": {"SGD": {}}}
    run("fit", write(phase, phase), "-o", "one")
    on_ranks(_fit_on_rank, folder)
    for tag in ("loss", "model_wise_grad_norm", "validate_0/loss", "validate_0/eval/accuracy"):
        assert values(tag) == pytest.approx(values(tag, "one"), abs=1e-5)
    assert names() == names("one")
