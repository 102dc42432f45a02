"""What is resident stays within the budget, by the kernel's count as well as the engine's."""

import os
import weakref

import lightning as L
import pytest
import torch
from harness import (
    MIB,
    Task,
    assert_same,
    batches,
    peak_growth,
    reopen_scratch,
    resident_bytes,
    scratch_mappings,
    stats,
    train,
)
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from zoo import MLP, CustomFunction, Siamese

from lightning_wse.streaming import _libc
from lightning_wse.streaming._engine import Engine


class Sampler(L.Callback):
    """Reads the mapped bytes at every layer of both passes, after clipping, and inside the optimizer's step."""

    def __init__(self, folder):
        self.folder = folder
        self.samples = []

    def sample(self, *_):
        self.samples.append(resident_bytes(self.folder))

    def on_fit_start(self, trainer, module):
        for layer in module.modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(self.sample)
                layer.weight.register_post_accumulate_grad_hook(self.sample)
        trainer.optimizers[0].register_step_post_hook(self.sample)

    on_before_optimizer_step = on_train_batch_end = sample


@pytest.mark.parametrize(("budget", "hidden"), [(2 * MIB, 256), (64 * MIB, 1024)], ids=["small-pages", "huge-pages"])
@pytest.mark.slow_after_first
def test_mapped_bytes_stay_within_the_budget(budget, hidden, tmp_path):
    sampler = Sampler(tmp_path)
    path = {"memoryx": "disk", "memoryx_dir": tmp_path, "device_budget": budget}
    module = train(path, lambda: Task(lambda: MLP(hidden, 24)), data=batches(2), gradient_clip_val=1, callbacks=sampler)
    assert stats(module)["memoryx_bytes"] > 5 * budget
    # The other half of the budget is for activations.
    assert budget / 4 < max(sampler.samples) <= budget / 2
    assert budget / 4 < stats(module)["peak_resident_bytes"] <= budget
    assert resident_bytes(tmp_path) == stats(module)["resident_bytes"] == 0


class Census(TorchDispatchMode):
    """Counts the live bytes, outside MemoryX, of everything that operations read or make."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.storages = weakref.WeakSet()
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            result = func(*args, **(kwargs or {}))
            self.storages.update(each.untyped_storage() for each in (*args, result) if isinstance(each, torch.Tensor))
        return result

    def count(self, *_):
        mapped = scratch_mappings(self.folder)
        outside = [each for each in self.storages if not any(a <= each.data_ptr() < b for a, b, _ in mapped)]
        self.peak = max(self.peak, sum(storage.nbytes() for storage in outside))


@pytest.mark.parametrize("transfer", ["auto", "copy"])
@pytest.mark.parametrize(("model", "depth"), [(MLP, 60), (Siamese, 30)], ids=["one-pass", "three-passes"])
@pytest.mark.slow_after_first
def test_activations_copies_and_partial_gradients_stay_within_the_budget(model, depth, transfer, tmp_path):
    def peak(budget):
        census = Census(tmp_path)

        class Counted(Task):
            def guard(self):
                return census

            def on_fit_start(self):
                for layer in list(self.model)[1::12]:
                    layer.register_forward_hook(census.count)
                    layer.register_full_backward_hook(census.count)

        path = {"memoryx": "disk", "memoryx_dir": tmp_path, "device_budget": budget, "transfer": transfer}
        module = train(path, lambda: Counted(lambda: model(128, depth)), data=batches(2))
        assert stats(module)["peak_resident_bytes"] <= budget
        return census.peak

    assert peak(MIB) <= MIB
    assert peak(256 * MIB) > 5 * MIB


class HugeTable(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.table = nn.Embedding(160_000, 1024, padding_idx=0)
        self.tied = tied

    def forward(self, tokens):
        x = self.table(tokens * 1597)
        return F.linear(x[:, 0], self.table.weight).logsumexp(-1).mean() / 100 if self.tied else x.square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("transfer", ["auto", pytest.param("copy", marks=pytest.mark.slow)])
@pytest.mark.parametrize("tied", [False, True], ids=["alone", "tied"])
@pytest.mark.slow_after_first
def test_scenario_12_a_table_far_larger_than_the_budget_needs_no_tuning(tied, transfer):
    def run(path):
        return train(path, lambda: Task(lambda: HugeTable(tied)), data=batches(2), gradient_clip_val=0.01)

    train("disk", data=batches(1))  # Loads whatever is imported on first use.
    with peak_growth() as growth:
        streamed = run({"memoryx": "disk", "device_budget": "64MiB", "transfer": transfer})
    # The table takes 625 MiB, and its training state four times that.
    assert growth[0] < 500 * MIB
    assert_same(streamed, run("plain"), exact=not (tied and transfer == "copy"))


def test_activations_that_the_model_holds_are_pointed_out():
    class Hoarder(nn.Linear):
        def forward(self, tokens):
            cache = [self.weight * torch.ones(512, 1)]
            for _ in range(40):
                cache.append(cache[-1].tanh())
            return cache[-1].mean()

    with pytest.warns(UserWarning, match="cannot move to MemoryX.*use_cache=False"):
        train("disk", lambda: Task(lambda: Hoarder(1024, 1)), data=batches(1))


def test_an_operation_that_cannot_be_split_says_so():
    with pytest.warns(UserWarning, match=r"shape \(48, 48\) takes 9.0 KiB.*Raise device_budget"):
        train({"transfer": "copy", "device_budget": "16KiB"}, lambda: Task(CustomFunction))


def test_the_next_weights_are_read_from_disk_ahead_of_their_use(tmp_path):
    engine = Engine(torch.device("cpu"), tier="disk", folder=tmp_path, budget=64 * MIB)
    with engine.building():
        layers = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(12)))
    x = torch.ones(1, 2048)

    def cached():
        return [_libc.is_cached(layer.weight.data_ptr() + 8 * MIB) for layer in layers]

    engine.start(layers)
    try:
        with torch.no_grad():
            for _ in range(2):
                layers(x)
            engine.stop()
            for descriptor in reopen_scratch(tmp_path):
                os.fsync(descriptor)
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            if any(cached()):
                pytest.skip("this file system keeps its files in memory")
            engine.start(layers)
            layers[0](x)
    finally:
        engine.stop()
    # The window of 128 MiB has moved on by one layer.
    assert cached()[8:] == [True, False, False, False]
