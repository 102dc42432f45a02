"""Against numbers from Levanter's own code."""

import builtins
import json

import lightning as L
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from simple_runs import QUIET, config, run, samples
from torch.utils.data import DataLoader

from lightning_wse import SimpleTrainConfig, optim
from lightning_wse.callbacks import SkipBadSteps, WeightEMA
from lightning_wse.data import ScheduledBatchSampler


@pytest.fixture
def golden(shared):
    return json.loads((shared / "golden" / "levanter-schedules.json").read_text())


def test_rates(golden):
    for case in golden["lr_schedules"]:
        own, tolerance = config(**case["config"]), 1e-6 * case["config"]["learning_rate"]
        assert [*own._curve.starts, own.num_train_steps] == case["cycle_boundaries"]
        assert [own.learning_rate_at(step) for step in case["steps"]] == pytest.approx(case["lr"], abs=tolerance, rel=0)
        optimizer = torch.optim.SGD([torch.zeros(1)])
        scheduler = optim.WarmupDecayLR(optimizer, **case["config"])
        for step, rate in zip(case["steps"], case["lr"], strict=True):
            scheduler.load_state_dict({"last_epoch": step})
            assert optimizer.param_groups[0]["lr"] == pytest.approx(rate, abs=tolerance, rel=0), case["name"]


def test_invalid_schedules(golden):
    for case in golden["invalid"]:
        with pytest.raises(getattr(builtins, case["raises"]), match=list(case["config"])[-1]):
            config(**case["config"])


def test_batches(golden):
    [case] = golden["batch_schedules"]
    batches = list(ScheduledBatchSampler(10**6, case["train_batch_size"], max(case["steps"]) + 1))
    assert [len(batches[step]) for step in case["steps"]] == case["batch_size"]
    assert [batches[step][0] for step in case["steps"]] == case["examples_before_step"]
    own = config(train_batch_size=case["train_batch_size"])
    assert [own.batch_size_at(step) for step in case["steps"]] == case["batch_size"]


class Scripted(L.LightningModule):
    """Its losses and gradients are the given ones."""

    def __init__(self, initial, steps):
        super().__init__()
        for name, values in initial.items():
            self.register_parameter(name, torch.nn.Parameter(torch.tensor(values)))
        self.steps = steps

    def training_step(self, batch):
        step = self.steps[self.global_step]
        total = sum((self.get_parameter(name) * torch.tensor(each)).sum() for name, each in step["grad"].items())
        return total - total.detach() + step["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_skipped_steps(golden):
    [case] = golden["skip_step"]
    steps = [{"loss": loss, "grad": {"w": [norm]}} for loss, norm in zip(case["loss"], case["grad_norm"], strict=True)]
    skipping = SkipBadSteps()
    assert (skipping.rolling_interval_length, skipping.sigma_factor) == (
        case["rolling_interval_length"],
        case["sigma_factor"],
    )
    trainer = L.Trainer(max_epochs=1, callbacks=[skipping], logger=False, enable_checkpointing=False, **QUIET)
    trainer.fit(Scripted({"w": [0.0]}, steps), range(len(steps)))
    assert skipping.skipped == case["skipped_steps"]


class Averages(L.Callback):
    def __init__(self):
        self.found = []

    def on_train_batch_end(self, trainer, module, *_):
        [ema] = [each for each in trainer.callbacks if isinstance(each, WeightEMA)]
        with ema.applied(trainer):
            self.found.append({name: each.tolist() for name, each in module.named_parameters()})


@pytest.mark.parametrize("path", ["plain", "disk"])
def test_adamw_with_clipping_decay_skipping_and_the_average(golden, path):
    for case in golden["adamw"]:
        steps, averages = case["steps"], Averages()
        seen = run(model=Scripted(case["initial_params"], steps), path=path, callbacks=[averages], **case["config"])
        for step, rate, weights, average in zip(steps, seen.rates, seen.weights, averages.found, strict=True):
            assert rate == pytest.approx(step["lr"], abs=1e-7)
            for name in weights:
                assert weights[name].tolist() == pytest.approx(step["params"][name], abs=1e-5), (
                    case["name"],
                    step["step"],
                )
                assert average[name] == pytest.approx(step["ema"][name], abs=1e-5)
        skipped = [number for each in seen.trainer.callbacks for number in getattr(each, "skipped", ())]
        assert skipped == [step["step"] for step in steps if step["skipped"]]


@given(
    st.integers(1, 30),
    st.dictionaries(st.integers(1, 12), st.integers(1, 5), max_size=3),
    st.integers(1, 3),
    st.none() | st.integers(0, 9),
)
def test_replicas_share_one_unbroken_stream_of_epochs(count, changes, replicas, seed):
    sizes = [{"start": start, "value": size * replicas} for start, size in sorted({0: 2, **changes}.items())]
    ranks = [
        ScheduledBatchSampler(count, sizes, 14, seed=seed, rank=at, num_replicas=replicas) for at in range(replicas)
    ]
    batches = [[index for share in shares for index in share] for shares in zip(*ranks, strict=True)]
    assert [*map(len, batches)] == [
        [each["value"] for each in sizes if each["start"] <= step][-1] for step in range(14)
    ]
    stream = [index for batch in batches for index in batch]
    for epoch, start in enumerate(range(0, len(stream), count)):
        shuffled = torch.randperm(count, generator=torch.Generator().manual_seed((seed or 0) + epoch)).tolist()
        assert (
            stream[start : start + count] == (shuffled if seed is not None else [*range(count)])[: len(stream) - start]
        )


@given(
    st.integers(1, 60),
    st.fixed_dictionaries(
        {},
        optional={
            **dict.fromkeys(("warmup", "rewarmup", "decay"), st.floats(0, 1) | st.integers(0, 80)),
            "lr_schedule": st.sampled_from(["constant", "cosine", "linear", "inv", "inv_sqrt"]),
            "cycle_length": st.integers(1, 80),
        },
    ),
)
def test_every_rate_lies_between_zero_and_the_peak(steps, fields):
    own = SimpleTrainConfig(train_batch_size=1, num_train_steps=steps, learning_rate=2.0, **fields)
    assert all(0 <= own.learning_rate_at(step) <= 2 + 1e-12 for step in range(steps + 3))


def test_the_sampler_serves_an_ordinary_loader():
    sampler = ScheduledBatchSampler(5, [{"start": 0, "value": 2}, {"start": 2, "value": 3}], 3)
    loader = DataLoader(samples(5), batch_sampler=sampler)
    assert [each["input_ids"][:, 0].tolist() for each in loader] == [[0, 1], [2, 3], [4, 0, 1]]
