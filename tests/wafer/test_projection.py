"""The counting against torch's counter and the published formula, and the projection against measurements."""

import dataclasses
import json
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import transformers
from harness import make_trainer
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode
from torchmetrics import MeanMetric

import lightning_wse
from lightning_wse import WSEAccelerator, callbacks
from lightning_wse.callbacks._workloads import workload_of
from lightning_wse.models import Gpt2Model
from lightning_wse.wafer._projection import FITTED, Job, project, scaling
from lightning_wse.wafer._systems import SYSTEMS

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import wafer_fit

SIZES = {"vocab_size": 1000, "hidden_size": 512, "num_hidden_layers": 4, "num_heads": 8, "filter_size": 2048}


def tokens(*shape):
    return dict.fromkeys(("input_ids", "labels", "attention_mask"), torch.ones(*shape, dtype=torch.long))


def job(batch_size=512, **keys):
    with torch.device("meta"):
        model = Gpt2Model(**SIZES, max_position_embeddings=2048, **keys)
    return Job(workload_of(model, tokens(2, 2048)), SYSTEMS["CS-2"], 1, batch_size)


@pytest.mark.slow
def test_the_published_points_even_without_their_own_model(shared):
    points = wafer_fit.read(shared / "golden/wafer-published.json")
    assert wafer_fit.fit(points) == pytest.approx(FITTED, rel=1e-3)
    core = [each for each in points if each["use"] == "core"]
    for name in {each["model"]["name"] for each in core}:
        without = wafer_fit.fit([each for each in points if each["model"]["name"] != name])
        for point in (each for each in core if each["model"]["name"] == name):
            assert wafer_fit.job(point).workload.flops == pytest.approx(point["derived"]["flops_per_sample"], rel=1e-4)
            errors = [wafer_fit.error(point, constants) for constants in (FITTED, without)]
            assert max(map(abs, errors)) < {"CS-2": 0.2, "CS-3": 0.35}[point["system"]], point["id"]


class Seeing(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Conv2d(3, 8, 3).requires_grad_(False)
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, stride=2), nn.BatchNorm2d(8), nn.ConvTranspose2d(8, 4, 2))
        self.table = nn.Parameter(torch.ones(8, 5))
        self.mean, self.history = MeanMetric(), []

    def training_step(self, batch, batch_idx):
        loss = (self.body(self.frozen(batch)) @ self.table).square().mean()
        self.history.append(loss.item())
        self.mean(loss)
        if self._trainer:
            self.log("rate", self.trainer.optimizers[0].param_groups[0]["lr"])
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_any_module_is_counted_as_torch_counts_it_and_is_left_alone():
    module, batch = Seeing(), torch.ones(4, 3, 18, 18)
    flops = workload_of(module, batch).flops
    assert (module.history, module.mean.update_count, module.body[1].num_batches_tracked) == ([], 0, 0)
    assert module.table.grad is None
    with FlopCounterMode(display=False) as counter:
        module.training_step(batch, 0).backward()
    assert flops == counter.get_total_flops()


def test_experts_windows_and_sparsity_change_the_work_and_widen_the_range():
    dense = project(plain := job())
    per_token = 512 * 2048 * 4
    ffn, attention = 6 * 2 * 512 * 2048 * per_token, 12 * 512 * 2048 * per_token
    mixture = project(job(moe={"num_experts": 8, "top_k": 2}))
    assert mixture["flops_per_step"] - dense["flops_per_step"] == ffn + 6 * 512 * 8 * per_token
    assert mixture["streamed_out_bytes"] > 4 * dense["streamed_out_bytes"]
    windowed = project(job(attention_sliding_window_length=512, sliding_window_every_other_decoder_layer=True))
    assert dense["flops_per_step"] - windowed["flops_per_step"] == attention * 3 / 8
    names = [name for name in plain.workload.trainable if name.endswith("linear_layer.weight")]
    sparse = project(dataclasses.replace(plain, densities=dict.fromkeys(names, 0.25)))
    assert dense["flops_per_step"] - sparse["flops_per_step"] == ffn * 3 / 4
    assert "sliding windows" in windowed["unbacked"]
    assert any("upper bound" in each for each in sparse["unbacked"])


def test_a_transformers_mixture_with_windows_is_counted_as_ours():
    class Wrapped(nn.Module):
        def forward(self, batch):
            return self.model(**batch).loss

    sizes = {"vocab_size": 1000, "hidden_size": 512, "num_hidden_layers": 4, "intermediate_size": 2048}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=8, num_key_value_heads=8, sliding_window=512)
    with torch.device("meta"):
        (wrapped := Wrapped()).model = transformers.AutoModelForCausalLM.from_config(config)
    ours = job(moe={"num_experts": 8, "top_k": 2}, nonlinearity="swiglu", attention_sliding_window_length=512)
    theirs = dataclasses.replace(ours, workload=workload_of(wrapped, tokens(2, 2048)))
    assert project(theirs)["flops_per_step"] == pytest.approx(project(ours)["flops_per_step"], rel=1e-3)


def test_what_limits_a_step_follows_the_batch():
    with torch.device("meta"):
        model = Gpt2Model(hidden_size=8192, filter_size=32768, num_heads=64, num_hidden_layers=2)
    wide = Job(workload_of(model, tokens(1, 1024)), SYSTEMS["CS-2"], 1, 1)
    jobs = job(batch_size=1), wide, dataclasses.replace(wide, batch_size=64)
    assert [project(each)["limited_by"] for each in jobs] == ["overhead", "link", "compute"]
    assert project(wide)["streamed_in_bytes"] == 4 * sum(each.numel() for each in model.parameters())
    points = scaling(jobs[2])
    assert [each["num_csx"] for each in points if each["fixed_batch"]][-1] == 64
    assert 1700 < points[-1]["growing_batch"] / points[0]["growing_batch"] < 2048


def test_a_run_reports_measured_and_projected_figures_apart(tmp_path):
    class Reader(callbacks.Callback):
        def on_train_end(self, trainer, *_):
            self.rate = trainer.get_callback(callbacks.RateProfiler).projected_rate

    listed = [callbacks.RateProfiler(), callbacks.FlopUtilization(), callbacks.SavePerformanceData(), Reader()]
    accelerator = WSEAccelerator("CS-2", "cpu", num_csx=2)
    trainer = make_trainer("disk", accelerator=accelerator, callbacks=listed, default_root_dir=tmp_path)
    trainer.fit(module := Seeing(), DataLoader(torch.ones(10, 3, 18, 18), batch_size=4))
    saved = json.loads((tmp_path / "performance.json").read_text())
    workload = workload_of(module, torch.ones(4, 3, 18, 18))
    assert len(module.history) == 3
    assert saved["flops_per_sec"] == pytest.approx(saved["samples_per_sec"] * workload.flops / 4)
    assert 0 < saved["flops_utilization"] < 1
    assert 0 < listed[1].flops_utilization == pytest.approx(trainer.callback_metrics["flops_utilization"].item())
    projected = project(Job(workload, SYSTEMS["CS-2"], 2, 4))["samples_per_second"]
    assert (saved["projected_system"], saved["projected_samples_per_sec"], listed[3].rate) == ("CS-2", *[projected] * 2)


def test_compile_only_projects_and_trains_nothing(tmp_path):
    trainer = lightning_wse.Trainer(
        backend=lightning_wse.backend("CSX", {"num_csx": 2}, compile_only=True),
        model_dir=tmp_path,
        model=lambda: Gpt2Model(**SIZES | {"num_hidden_layers": 1}),
        optimizer=lambda model: torch.optim.SGD(model.parameters()),
        loop=callbacks.TrainingLoop(num_steps=7),
    )
    trainer.fit([tokens(4, 16)])
    log = (tmp_path / "latest_run.log").read_text()
    assert ("Projected on 2 x CS-3" in log, "for 7 steps" in log, trainer.global_step) == (True, True, 0)
