"""The built-in callbacks and loggers in `lightning_wse.Trainer`, against a loop that is written out."""

import functools
import json
import os
import sys

import numpy as np
import pytest
import torch
from harness import batches
from probing import Memory, Stack, norm
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchmetrics import MeanMetric

import lightning_wse
from lightning_wse import callbacks as C
from lightning_wse.formats import load_mdl
from lightning_wse.loggers import TensorBoardLogger, WandbLogger

BACKENDS = {"CPU": ("CPU", {}), "host": ("CSX", {}), "disk": ("CSX", {"memoryx": "disk", "device_budget": "512KiB"})}
RATES = {"local_samples_per_sec", "avg_samples_per_sec", "avg_steps_per_sec"}
MATRICES = ["layers.0.0.weight", "layers.1.0.weight"]
on_each_backend = pytest.mark.parametrize("where", BACKENDS)
on_each_device = pytest.mark.parametrize("where", ["CPU", "disk"])


class Scored(Stack):
    def __init__(self):
        super().__init__(unused=False)
        self.mean = MeanMetric()

    def forward(self, tokens):
        if not self.training:
            self.mean.update(tokens.float())
        return super().forward(tokens)

    def eval_metrics(self):
        return {"eval/token": self.mean}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.5)


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def make(folder, where, *callbacks, steps=3, **options):
    """Its `Memory` is `trainer.loggers[0]`."""
    kind, settings = BACKENDS[where]
    defaults = {"model": Scored, "optimizer": adamw, "schedulers": halving, "seed": 0}
    defaults |= {"loop": C.TrainingLoop(max_steps=steps), "loggers": [Memory()], "callbacks": callbacks}
    return lightning_wse.Trainer(
        backend=lightning_wse.backend(kind, **settings), model_dir=folder, **defaults | options
    )


def fitted(*args, val=None, ckpt_path=..., **options):
    trainer = make(*args, **options)
    trainer.fit(batches(3), val, ckpt_path)
    return trainer


def initial():
    torch.manual_seed(0)
    return Scored()


def assert_equal(left, right):
    torch.testing.assert_close(dict(left), dict(right), rtol=0, atol=0)


@functools.cache
def written_out():
    """The weights after three steps, and what each step should log."""
    model, steps, outputs = initial(), {}, []
    optimizer = adamw(model)
    scheduler = halving(optimizer)
    model.layers[0].register_forward_hook(lambda module, args, output: outputs.append(output))
    for step, tokens in enumerate(batches(3), start=1):
        optimizer.zero_grad()
        loss = model(tokens)
        outputs[-1].retain_grad()
        loss.backward()
        trained, output = [each for each in model.parameters() if each.requires_grad], outputs[-1]
        steps[step] = {
            "loss": loss.detach(),
            "lr/0": optimizer.param_groups[0]["lr"],
            "weight_decay/0": 0.5,
            "input": tokens,
            "model_wise_params_norm": norm(trained),
            "model_wise_grad_norm": norm(each.grad for each in trained),
            **{f"per_layer_grad_norm/layer_{n}": norm(p.grad for p in model.layers[n].parameters()) for n in (0, 1)},
            "seen/layers.0.grad": output.grad,
            "size/layers.0": norm([output]),
            "size/__all__": norm([output]),
        }
        optimizer.step()
        scheduler.step()
    loss = sum(model(tokens).item() for tokens in batches(2)) / 2
    return model.state_dict(), steps, loss


@on_each_backend
def test_those_that_watch_report_the_truth_and_change_nothing(tmp_path, where):
    listeners = [C.SummaryTensorListener("seen", "layers.0.grad"), C.NormTensorListener("size", "layers.0")]
    others = [C.LogOptimizerParamGroup(["lr", "weight_decay"]), C.LogInputSummaries(), C.CountParams()]
    trainer = fitted(tmp_path, where, *listeners, *others, C.DumpActivations(), C.OpProfiler(2, 2), val=batches(2))
    (weights, steps, val_loss), logged = written_out(), trainer.loggers[0].steps
    assert_equal(trainer.model.state_dict(), weights)
    for step, expected in steps.items():
        assert {tag for tag in logged[step] if "validate" not in tag} == expected.keys() | RATES
        torch.testing.assert_close({tag: logged[step][tag] for tag in expected}, expected)
    assert logged[3]["validate_0/loss"] == pytest.approx(val_loss)
    assert logged[3]["validate_0/eval/token"] == pytest.approx(batches(2).dataset.float().mean().item())
    assert f"| Total | {sum(each.numel() for each in trainer.model.parameters()):,} |" in logged[0]["parameter_counts"]
    assert trainer.get_callback(C.RateProfiler).total_count == 8

    events = EventAccumulator(str(tmp_path / "events")).Reload()
    assert {each.step: each.value for each in events.Scalars("loss")} == {n: steps[n]["loss"].item() for n in steps}
    assert events.Scalars("validate_0/eval/token")[0].step == 3
    assert f"Step=3, Loss={steps[3]['loss']:.5f}, Rate=" in (tmp_path / "latest_run.log").read_text()

    logs = tmp_path / "cerebras_logs/latest"
    training, validation = logs / "executors/000001", logs / "executors/000002"
    figures = [json.loads((folder / "performance.json").read_text()) for folder in (training, validation)]
    assert [each["total_samples"] for each in figures] == [12, 8]
    assert {"layers.0", "lm_head.grad"} < set((training / "available_tensor_names.txt").read_text().split())
    trace = json.loads((logs / "chrome_trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "NllLossBackward0" for event in trace) == 1
    with np.load(tmp_path / "act_dumps/act_dumps.npz") as dump:
        assert np.array_equal(dump["step_3/batch_0/layers.0.grad"], steps[3]["seen/layers.0.grad"].numpy())


@on_each_device
def test_those_that_watch_leave_a_resume_exact(tmp_path, where):
    def noisy():
        model = Scored()
        model.layers[0].append(torch.nn.Dropout(0.2))
        return model

    def run(name, **options):
        watchers = [C.SummaryTensorListener("seen", "layers.1*"), C.NormTensorListener("size", "layers.*")]
        watchers += [C.LogInputSummaries(), C.CountParams(), C.DumpActivations(), C.SaveCheckpointState(2)]
        options |= {"loop": C.TrainingLoop(max_steps=2, grad_accum_steps=2, eval_frequency=1), "model": noisy}
        trainer = fitted(tmp_path / name, where, *watchers, val=batches(1), checkpoint=C.Checkpoint(steps=1), **options)
        logged = trainer.loggers[0].steps
        return trainer.model.state_dict(), {tag: each for tag, each in logged[2].items() if "per_sec" not in tag}

    whole, resumed = run("whole"), run("resumed", ckpt_path=tmp_path / "whole/checkpoint_1.mdl", seed=1)
    assert {"loss", "seen/layers.1.grad", "model_wise_grad_norm", "validate_0/eval/token"} < whole[1].keys()
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_norms_stream_nothing_more(tmp_path):
    class Traffic(C.Callback):
        def on_fit_end(self, trainer, loop):
            self.bytes = trainer._lightning.accelerator.get_device_stats("cpu")["streamed_in_bytes"]

    def streamed(name, *callbacks):
        options = {"precision": C.MixedPrecision(enabled=False, max_gradient_norm=0.01)}
        return fitted(tmp_path / name, "disk", Traffic(), *callbacks, **options).get_callback(Traffic).bytes

    assert 0 < streamed("with") <= streamed("without", {"ComputeNorm": None})


@on_each_device
def test_checkpoints_are_pruned_split_described_and_loaded_in_part(tmp_path, where):
    params = {"trainer": {"init": {"model": {"name": "stack"}}}}
    keeping = [C.KeepNCheckpoints(1), C.SaveCheckpointState(2), C.ModelZooParamsMetadata(params)]
    fitted(tmp_path, where, *keeping, checkpoint=C.Checkpoint(steps=1))
    names = ["checkpoint_3.mdl", "model_checkpoint_2.mdl", "model_checkpoint_3.mdl"]
    assert sorted(file.name for file in tmp_path.glob("*.mdl")) == names
    whole, second, third = (load_mdl(tmp_path / name) for name in names)
    assert whole["__metadata__"] == [{"version": "2.4.0", "model_name": "stack", "params": params}]
    assert second.keys() == third.keys() == {"model"}
    assert_equal(third["model"], written_out()[0])

    from_part = fitted(tmp_path / "part", where, ckpt_path=tmp_path / names[2])
    filtered = fitted(tmp_path, where, C.LoadCheckpointStates("model"))
    assert filtered.loggers[0].steps[1]["lr/0"] == 0.01
    assert filtered.loggers[0].steps[1]["loss"] < written_out()[1][1]["loss"]
    assert_equal(filtered.model.state_dict(), from_part.model.state_dict())


@on_each_device
def test_lora_starts_from_a_base_checkpoint_and_resumes(tmp_path, where):
    def lora():
        return C.Lora({"r": 2, "alpha": 4, "dropout": 0.2, "target_modules": ["Sequential"]})

    make(tmp_path / "base", where).save_checkpoint()
    options = {"checkpoint": C.Checkpoint(steps=1), "ckpt_path": tmp_path / "base/checkpoint_0.mdl", "seed": 5}
    whole = fitted(tmp_path, where, lora(), C.LoadCheckpointStates("model"), **options)
    weights, base = whole.model.state_dict(), initial().state_dict()
    assert whole.loggers[0].steps[1]["loss"] == written_out()[1][1]["loss"]
    assert weights.keys() - base.keys() == {f"layers.{n}.0.lora_{part}" for n in "01" for part in "AB"}
    assert weights["layers.0.0.lora_B"].all()
    assert_equal({name: weights[name] for name in base}, base)
    resumed = fitted(tmp_path / "again", where, lora(), ckpt_path=tmp_path / "checkpoint_1.mdl")
    assert_equal(resumed.model.state_dict(), weights)
    model = Scored()
    with pytest.raises(ValueError, match="Lora has frozen every parameter"):
        fitted(tmp_path / "early", where, lora(), model=model, optimizer=adamw(model))


@on_each_device
def test_selective_grad_moves_only_the_outliers_and_resumes(tmp_path, where):
    whole = fitted(tmp_path, where, C.SelectiveGrad({}), checkpoint=C.Checkpoint(steps=1))
    weights, start = whole.model.state_dict(), initial().state_dict()
    for name in MATRICES:
        assert torch.equal(weights[name] != start[name], start[name].abs() >= 2.25 * start[name].abs().std(0))
    resumed = fitted(tmp_path / "again", where, C.SelectiveGrad({}), ckpt_path=tmp_path / "checkpoint_1.mdl")
    assert_equal(resumed.model.state_dict(), weights)


@on_each_device
def test_a_bad_loss_stops_the_fit_and_each_ending_sends_one_mail(tmp_path, where, mail):
    class Spoil(C.Callback):
        def on_after_forward(self, trainer, model, outputs, batch):
            if trainer.global_step:
                outputs["loss"] = outputs["loss"] * torch.nan

    url, received = mail
    notification = C.EmailNotification("a@example.org", f"{url}/200")
    fitted(tmp_path, where, notification, steps=1)
    trainer = make(tmp_path, where, Spoil(), notification)
    with pytest.raises(ValueError, match="step 2 is NaN"):
        trainer.fit(batches(3))
    with pytest.raises(ValueError, match="validation batch 0 is NaN"):
        trainer.validate(batches(1))
    assert all(each.isfinite().all() for each in trainer.model.parameters())
    subjects = ["Training has finished", "Training has failed", "Validation has failed"]
    assert [each["subject"] for each in received] == subjects
    assert received[1]["body"].startswith(f"Training has failed at step 1, in {tmp_path}.\n\nValueError")


@on_each_device
def test_settings_take_effect_before_the_model_or_are_named_in_the_notice(tmp_path, where, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    for name in ("huggingface_hub.constants", "datasets.config"):
        monkeypatch.delitem(sys.modules, name, raising=False)

    def model():
        assert os.environ["HF_HOME"] == str(tmp_path / "cache")
        return Scored()

    flag = "csx.performance.transfer_processes"
    flags = [kind(**{flag: 2}) for kind in (C.GlobalFlags, C.ScopedTrainFlags, C.ScopedValidateFlags)]
    loggers = [TensorBoardLogger(tmp_path / "old", legacy_event_dirs=True)]
    others = [C.HFCacheDir(tmp_path / "cache"), C.DebugArgsPath("debug.yaml")]
    fitted(tmp_path, where, *flags, *others, model=model, loggers=loggers, val=batches(1), steps=1)
    notice = "; ".join([*(f"{type(each).__name__} {flag}" for each in flags), "DebugArgsPath debug_args_path"])
    assert (tmp_path / "latest_run.log").read_text().count(notice) == 1
    for folder, tag in (("train", "lr/0"), ("eval", "eval/token")):
        assert {"loss", tag} < set(EventAccumulator(str(tmp_path / "old" / folder)).Reload().Tags()["scalars"])
    assert not (tmp_path / "events").exists()


@on_each_device
def test_wandb_has_one_run_for_each_model_dir(tmp_path, where, wandb):
    def run(folder):
        trainer = fitted(tmp_path / folder, where, loggers=[WandbLogger("p")])
        assert wandb.run.summary["loss"] == written_out()[1][3]["loss"].item()
        assert wandb.run.dir.startswith(str(tmp_path / folder))
        return trainer, wandb.run.id

    (first, one), (second, same), (third, other) = run("a"), run("a"), run("b")
    assert one == same != other
    second.log_metrics(late=1)
    # The end of one trainer does not end the run that another is using.
    first._finalize()
    third._finalize()
    assert (wandb.run.id, wandb.run.summary["late"]) == (one, 1)
    second._finalize()
    assert wandb.run is None
