import json
import logging
import os
import sys

import pytest
import torch
from harness import assert_same, make_trainer
from hypothesis import given
from hypothesis import strategies as st
from jsonargparse import ArgumentParser
from lightning.pytorch.callbacks import ModelCheckpoint
from torchmetrics import MeanMetric
from zoo_hooks import Memory, Regression, fit, rows

from lightning_wse import callbacks as C
from lightning_wse.callbacks import _email_notification

SIZE = "csx.performance.micro_batch_size"


def test_group_values_are_those_that_the_step_used(tmp_path):
    memory = Memory()
    fit(tmp_path, C.LogOptimizerParamGroup(["lr", "momentum"]), logger=memory, train=rows(3))
    assert memory.values["lr/0"] == {1: 0.1, 2: 0.05, 3: 0.025}
    assert memory.values["momentum/0"][3] == 0.9
    with pytest.raises(ValueError, match="Did you mean 'momentum'"):
        fit(tmp_path, C.LogOptimizerParamGroup("momentun"))


class Measured(Regression):
    def __init__(self):
        super().__init__()
        self.trained, self.validated = MeanMetric(), MeanMetric()

    def training_step(self, batch, batch_idx):
        self.trained.update(batch)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.validated.update(batch)


def test_eval_metrics_cover_one_loader_each_and_spare_trainings(tmp_path):
    memory, loaders = Memory(), [rows(1), rows(3)]
    options = {"val": loaders, "val_check_interval": 2, "num_sanity_val_steps": 1, "logger": memory}
    module = fit(tmp_path, C.ModelEvalMetrics(), module=Measured(), **options)
    for index, loader in enumerate(loaders):
        expected = dict.fromkeys((2, 4), loader.dataset.mean())
        torch.testing.assert_close(memory.values[f"validate_{index}/validated"], expected)
    assert "validate_0/trained" not in memory.values
    assert (module.trained.update_count, module.validated.update_count) == (4, 0)
    module.eval_metrics = lambda: {"eval/mean": module.validated}
    module.trainer.validate(module, loaders[0], verbose=False)
    torch.testing.assert_close(module.trainer.callback_metrics, {"validate_0/eval/mean": loaders[0].dataset.mean()})


def test_rates_leave_out_validation(tmp_path, monkeypatch):
    class Timed(Regression):
        now = 0.0

        def forward(self, batch):
            self.now += 1 if self.training else 100
            return super().forward(batch)

    module, profiler = Timed(), C.RateProfiler()
    monkeypatch.setattr("lightning_wse.loggers._rates.time", type("Clock", (), {"perf_counter": lambda: module.now}))
    fit(tmp_path, profiler, C.SavePerformanceData(), module=module, val=rows(1), val_check_interval=2)
    assert (profiler.total_count, profiler.elapsed_seconds, profiler.rate, profiler.global_rate) == (8, 4, 2, 2)
    figures = {"total_samples": 8, "total_time": 4, "rate": 2, "global_rate": 2, "samples_per_sec": 2}
    assert json.loads((tmp_path / "performance.json").read_text()).items() >= figures.items()


def saving(folder, *callbacks, save_last=None, **options):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1, save_last=save_last)
    return fit(folder, *callbacks, saver, enable_checkpointing=True, **options)


def test_metadata_keeps_the_history_of_configs(tmp_path):
    first, second = {"trainer": {"init": {"model": {"name": "gpt2"}, "model_dir": tmp_path}}}, {"a": 1}
    for step, params in enumerate([first, first, second]):
        start = tmp_path / f"step={step}.ckpt" if step else None
        saving(tmp_path, C.ModelZooParamsMetadata(params), max_steps=step + 1, ckpt_path=start)
    history = torch.load(tmp_path / "step=3.ckpt")["__metadata__"]
    assert [entry["model_name"] for entry in history] == ["gpt2", "Regression"]
    assert history[0]["params"]["trainer"]["init"]["model_dir"] == str(tmp_path)
    assert history[1] == {"version": "2.4.0", "model_name": "Regression", "params": second}


@pytest.mark.parametrize("path", ["plain", "host"])
def test_only_the_named_states_are_loaded(tmp_path, path):
    saving(tmp_path, path=path, max_steps=2)
    file = tmp_path / "step=2.ckpt"

    def resumed(states):
        return fit(tmp_path, C.LoadCheckpointStates(states), path=path, ckpt_path=file)

    fresh = Regression()
    fresh.load_state_dict(torch.load(file)["state_dict"])
    fit(tmp_path, module=fresh)
    assert_same(resumed("model"), fresh)
    assert_same(resumed(["grad_scaler"]), fit(tmp_path))
    counted = resumed("model,global_step")
    assert counted.trainer.global_step == 6
    assert_same(counted, fresh)
    assert_same(resumed("model,optimizer,schedulers,global_step,dataloader"), resumed("all"))
    with pytest.raises(ValueError, match=r"'sparsity', which the checkpoint lacks. It has: model, optimizer"):
        resumed("model,sparsity")


@pytest.mark.parametrize("path", ["plain", "host"])
def test_old_checkpoints_go_and_their_weights_stay(tmp_path, path):
    (tmp_path / "step=0.ckpt").write_text("from an earlier run")
    module = saving(tmp_path, C.KeepNCheckpoints(2), C.SaveCheckpointState(3), save_last=True, path=path)
    kept = ["last", "model_step=3", "model_step=4", "step=0", "step=3", "step=4"]
    assert sorted(file.stem for file in tmp_path.iterdir()) == kept
    for step in (3, 4):
        part, whole = (torch.load(tmp_path / f"{prefix}step={step}.ckpt") for prefix in ("model_", ""))
        assert part.keys() == {"state_dict", "pytorch-lightning_version"}
        torch.testing.assert_close(part["state_dict"], whole["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(part["state_dict"], module.state_dict())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: C.KeepNCheckpoints(0), "n must"),
        (lambda: C.SaveCheckpointState(0), "k must"),
        (lambda: C.SaveCheckpointState(1, checkpoint_name="{ckpt_name}"), "checkpoint_name"),
        (lambda: C.SaveCheckpointState(1, checkpoint_name="{step}{epoch}"), "checkpoint_name"),
        (lambda: C.SaveCheckpointState(1, checkpoint_name="{step"), "checkpoint_name"),
        (lambda: C.LoadCheckpointStates("model,"), "load_checkpoint_states"),
        (lambda: C.LoadCheckpointStates("all,model"), "load_checkpoint_states"),
        (lambda: C.LogOptimizerParamGroup([]), "keys"),
        (lambda: C.GlobalFlags(**{"csx.performance.microbatch": 1}), f"nearest is '{SIZE}'"),
        (lambda: C.EmailNotification("a@example.org", "no url"), "notification_endpoint"),
        *[
            (lambda size=size: C.ScopedTrainFlags({SIZE: size}), SIZE)
            for size in (0, True, 1.5, "4", [1], {"explore": {"min": 4, "max": 2}}, {"explore": {"least": 1}})
        ],
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@given(st.lists(st.sampled_from(["model", "optimizer", "global_step"]), min_size=1), st.sampled_from([",", ", "]))
def test_states_read_the_same_as_text_and_as_a_list(names, comma):
    assert C.LoadCheckpointStates(comma.join(names)).states == C.LoadCheckpointStates(names).states == set(names)


@pytest.mark.parametrize("section", ["init_args", "dict_kwargs"])
def test_flags_survive_a_saved_config(section):
    flags = {SIZE: {"explore": {"min": 1, "max": 8}}, "csx.debug.ini.a_b": True}
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--callbacks", type=list[C.Callback])
    arguments = {"flags": flags} if section == "init_args" else flags
    config = parser.parse_object({"callbacks": [{"class_path": "ScopedTrainFlags", section: arguments}]})
    assert parser.instantiate(parser.parse_string(parser.dump(config))).callbacks[0].flags == flags


def test_a_plain_trainer_names_the_settings_without_effect(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch.wse"), "handlers", [caplog.handler])
    fit(tmp_path, C.ScopedValidateFlags(csx={"debug": {"drop_data": True}}), C.DebugArgsPath("a"))
    expected = (
        "These settings have no effect here: ScopedValidateFlags csx.debug.drop_data; DebugArgsPath debug_args_path."
    )
    assert expected in caplog.messages


def test_the_hugging_face_cache_moves_even_after_its_import(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    names = ("HF_HOME", "TRANSFORMERS_CACHE", "HF_DATASETS_CACHE")
    monkeypatch.setattr(os, "environ", {key: value for key, value in os.environ.items() if key != "HF_HUB_CACHE"})
    monkeypatch.delitem(sys.modules, "datasets.config", raising=False)
    for name in ("HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.setattr(constants, name, "before")
    fit(tmp_path, C.HFCacheDir(tmp_path), train=rows(1))
    assert {os.environ[name] for name in names} == {str(tmp_path)}
    assert str(tmp_path / "hub") == constants.HF_HUB_CACHE


class Failing(Regression):
    def validation_step(self, batch):
        raise ZeroDivisionError("the cause")


def test_one_mail_for_each_ending(tmp_path, mail, monkeypatch):
    url, received = mail
    monkeypatch.setenv("CEREBRAS_NOTIFICATION_ENDPOINT", f"{url}/200")
    notification = C.EmailNotification("a@example.org")
    fit(tmp_path, notification)
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, notification, module=Failing(), val=rows(1))
    with pytest.raises(ZeroDivisionError):
        make_trainer("plain", callbacks=[notification]).validate(Failing(), rows(1))
    body = f"Training has finished at step 4, in {tmp_path}."
    assert received[0] == {"mailto": "a@example.org", "subject": "Training has finished", "body": body}
    assert [each["subject"] for each in received[1:]] == ["Training has failed", "Validation has failed"]
    assert "ZeroDivisionError: the cause" in received[1]["body"]


@pytest.mark.parametrize(("answer", "reason"), [("500", "500"), ("silent", "timed out")])
def test_a_failed_post_warns_and_the_runs_error_stands(tmp_path, mail, monkeypatch, answer, reason):
    monkeypatch.setattr(_email_notification, "_TIMEOUT_SECONDS", 0.2 if answer == "silent" else 10)
    notification = C.EmailNotification(["a@example.org"], f"{mail[0]}/{answer}")
    with pytest.raises(ZeroDivisionError), pytest.warns(UserWarning, match=f"could not post.*{reason}"):
        fit(tmp_path, notification, module=Failing(), val=rows(1))
