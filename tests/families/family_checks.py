"""What is asked of every family."""

import copy
import json
import math

import lightning as L
import pytest
import torch
import yaml
from harness import assert_same, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_wse.cli import main
from lightning_wse.models import PretrainedModel


def imported(source, architecture=None, **overrides):
    return PretrainedModel(pretrained=str(source), architecture=architecture, overrides=overrides or None)


class Fitting(L.LightningModule):
    def __init__(self, build, rate=1e-3):
        super().__init__()
        self.model, self.rate, self.losses = build(), rate, []

    def training_step(self, batch):
        loss = self.model(batch)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=self.rate)


def assert_streams_exactly(build, batch, paths=("disk", "copy")):
    """Three steps. The copying path may multiply in tiles, and so round otherwise."""
    batches = torch.utils.data.DataLoader([batch] * 3, batch_size=None)
    plain = train("plain", lambda: Fitting(build), data=batches)
    for path in paths:
        assert_same(train(path, lambda: Fitting(build), data=batches), plain, exact=path == "disk")


def assert_overfits(build, batch, steps=40, rate=1e-2, share=0.2):
    torch.manual_seed(0)
    module = Fitting(build, rate)
    optimizer = module.configure_optimizers()
    for _ in range(steps):
        optimizer.zero_grad()
        module.training_step(batch).backward()
        optimizer.step()
    assert module.losses[-1] < share * module.losses[0], module.losses
    return module.model


def assert_restarts_exactly(make_processor, before=3, after=3):
    """``make_processor(**options)`` must give fewer than ``before + after`` batches an epoch, so that one ends."""

    def endless(loader):
        while True:
            yield from loader

    loader = make_processor().create_dataloader()
    batches = endless(loader)
    for _ in range(before):
        next(batches)
    state = copy.deepcopy(loader.state_dict())
    (resumed := make_processor().create_dataloader()).load_state_dict(state)
    for _, found in zip(range(after), endless(resumed), strict=False):
        torch.testing.assert_close(found, next(batches), rtol=0, atol=0)


def shipped(*names):
    """Parameters for a test of these files of the corpus. Only the first is quick."""
    return [pytest.param(name, marks=[pytest.mark.slow] * bool(index)) for index, name in enumerate(names)]


def check_shipped(shared, capsys, name, shrink):
    """The file plans with Model Zoo's count, and trains and validates once ``shrink(model, loaders)`` has edited it.

    That function also writes the data, into the working folder. Returns the run's scalars.
    """
    path = shared / "corpus/modelzoo-2.4" / name
    capsys.readouterr()
    assert main(["plan", str(path), "--json"]) == 0
    [phase] = json.loads(capsys.readouterr().out)["phases"]
    counts = json.loads((shared / "golden/parameter-counts.json").read_text())["parameters"]
    assert phase["parameters"] == counts[name] if name in counts else phase["parameters"] > 0
    assert phase["projection"]["samples_per_second"] > 0

    trainer = json.loads(json.dumps(yaml.safe_load(path.read_text())))["trainer"]
    init, fit = trainer["init"], trainer["fit"]
    init |= {
        "loop": {"max_steps": 2, "eval_steps": 1, "eval_frequency": 2},
        "logging": {"log_steps": 1},
        "checkpoint": {},
    }
    init["precision"]["initial_loss_scale"] = 2**10  # The first steps would otherwise overflow, as on a wafer.
    fit.pop("ckpt_path", None)
    fit["val_dataloader"] = fit.get("val_dataloader") or copy.deepcopy(fit["train_dataloader"])
    loaders = [fit["train_dataloader"], fit["val_dataloader"]]
    for loader in loaders:
        loader |= {"batch_size": 2, "num_workers": 0}
    shrink(init["model"], loaders)
    with open("shrunk.yaml", "w") as file:
        yaml.safe_dump({"trainer": {"init": init, "fit": fit}}, file)
    assert main(["fit", "shrunk.yaml", "-o", "out"]) == 0
    events = EventAccumulator("out/events").Reload()
    found = {tag: [each.value for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    assert len(found["loss"]) == 2
    assert all(0 < each < math.inf for each in found["loss"] + found["model_wise_grad_norm"] + found["validate_0/loss"])
    return found
