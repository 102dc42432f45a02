"""Under WSEStrategy each optimizer steps in pieces and is shared by the ranks, with the plain run's result."""

import functools

import pytest
import torch
from harness import Task, assert_same, batches, make_trainer, stats, train
from lightning.pytorch.callbacks import ModelCheckpoint
from ranks import copy_of, on_ranks, rank_trainer
from torch.utils._pytree import tree_leaves
from zoo import MLP

from lightning_wse import optim
from lightning_wse.optim._build import build_schedulers
from lightning_wse.streaming._footprint import Footprint
from lightning_wse.streaming._optimizer import steps_in_pieces

ARGUMENTS = {
    "AdamW": {},
    "Adam": {"amsgrad": True},
    "AdamBase": {"l2_regularization_rate": 0.1},
    "SGD": {"momentum": 0.9, "dampening": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True},
}
OWN = ["AdamW", "Adam", "Adafactor", "Lamb", "Lion", "SGD"]
NAMES = [*OWN, "AdamBase", "Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
# Pieces of 16 KiB, so that each matrix is cut up.
SMALL = {"memoryx": "disk", "device_budget": "128KiB"}


class Scheduled(Task):
    def __init__(self, name):
        super().__init__(lambda: MLP(hidden=101, depth=0))
        self.name = name

    def lr_adjustment_groups(self):
        return {"first": (["model.0.weight"], 0.5)}

    def configure_optimizers(self):
        build = functools.partial(getattr(optim, self.name), **ARGUMENTS.get(self.name, {}))
        optimizer = optim.OptimizerFactory(build)(self)
        schedulers = [optim.CosineDecayLR(optimizer, 0.01, 0.001, 4)]
        if self.name != "Rprop":
            schedulers.append(optim.LinearWD(optimizer, 0.1, 0.2, 4))
        return [optimizer], [
            {"scheduler": each, "interval": "step"} for each in build_schedulers(optimizer, schedulers)
        ]


def run(path, name, **options):
    return train(path, functools.partial(Scheduled, name), data=batches(3), **options)


@functools.cache
def plain(name):
    return run("plain", name)


def state(module):
    return module.trainer.optimizers[0].state_dict()["state"]


@pytest.mark.parametrize(("name", "path"), [*((name, SMALL) for name in NAMES), ("AdamW", "copy"), ("Lamb", "host")])
def test_weights_and_state_are_identical_to_the_plain_run(name, path):
    streamed = run(path, name)
    assert steps_in_pieces(streamed.trainer.optimizers[0])
    assert_same(streamed, plain(name))
    torch.testing.assert_close(state(streamed), state(plain(name)), rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_the_estimate_on_the_meta_device_is_what_a_run_allocates(name):
    with torch.device("meta"):
        module = Scheduled(name)
    estimate = Footprint.of(module.parameters(), module.configure_optimizers()[0])
    assert estimate.optimizer_state == sum(each.nbytes for each in tree_leaves(state(plain(name))) if each.dim())
    assert estimate.weights == estimate.gradients == sum(each.nbytes for each in plain(name).parameters())


def test_a_subclass_takes_whole_steps():
    class Mine(optim.AdamW):
        pass

    assert not steps_in_pieces(Mine([torch.zeros(1)]))


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("name", OWN)
def test_a_resumed_run_is_identical(name, tmp_path):
    run(
        SMALL,
        name,
        max_steps=2,
        enable_checkpointing=True,
        callbacks=ModelCheckpoint(tmp_path, "saved", every_n_train_steps=2),
    )
    resumed = Scheduled(name)
    make_trainer(SMALL).fit(resumed, batches(3), ckpt_path=tmp_path / "saved.ckpt")
    assert resumed.losses == plain(name).losses[2:]
    found, expected = ((each.state_dict(), state(each)) for each in (resumed, plain(name)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


class Measured(Scheduled):
    def on_train_end(self):
        self.held = stats(self).get("memoryx_bytes")


def on_one_rank(path, name):
    trainer = rank_trainer(path)
    torch.manual_seed(0)
    module = Measured(name)
    trainer.fit(module, batches(4))
    return copy_of(module.state_dict()), [copy_of(each) for _, each in sorted(state(module).items())], module.held


def on_each_path():
    return [[on_one_rank(path, name) for path in ("plain", SMALL)] for name in ("AdamW", "Adafactor")]


@pytest.mark.slow
def test_two_ranks_share_the_state_and_match_ddp():
    for rank in on_ranks(on_each_path):
        for ddp, streamed in rank:
            torch.testing.assert_close(streamed[:2], ddp[:2], rtol=0, atol=0)
            weights, arrays = (sum(each.nbytes for each in tree_leaves(part)) for part in ddp[:2])
            # Its own gradients, and about half of the rest.
            assert streamed[2] < weights + 0.6 * (weights + arrays)
