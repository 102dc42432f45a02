"""The ranks of a node hold one copy of the weights and optimizer state, and split the work."""

import os
import re
import resource
import time
from pathlib import Path

import lightning as L
import psutil
import pytest
import torch
from harness import MIB, EvaluatedTask, Task, batches, make_trainer, peak_growth, stats
from ranks import copy_of, launch, on_ranks, rank, rank_trainer
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from zoo import MLP


def wide():
    return MLP(1024, 8)  # 32 MiB of weights.


def file_bytes(folder):
    """By the kernel's count, what the scratch files that this process has open take on the disk."""
    links = [link for link in Path("/proc/self/fd").iterdir() if str(folder) in os.path.realpath(link)]
    return {link.stat().st_ino: link.stat().st_blocks * 512 for link in links}


class Measure(L.Callback):
    def __init__(self, folder):
        self.folder = folder
        self.counted, self.files = [], {}

    def on_train_batch_end(self, trainer, module, *_):
        self.counted.append(stats(module)["memoryx_bytes"])

    def on_train_end(self, trainer, module):
        self.files = file_bytes(self.folder)


class OneEdit(Task):
    def on_train_batch_start(self, batch, index):
        if index == 1:
            self.load_state_dict(self.state_dict())


def measure(make, tier, folder, task=Task, frozen=False):
    record = Measure(folder)
    options = {"gradient_clip_val": 1.0, "accumulate_grad_batches": 2, "max_steps": 2, "callbacks": record}
    trainer = make({"memoryx": tier, "memoryx_dir": folder}, **options)
    with trainer.init_module():
        module = task(wide)
    if frozen:
        module.requires_grad_(False).model[-1].requires_grad_(True)
    trainer.fit(module, batches(8))
    return record.counted, record.files


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_two_ranks_take_at_most_1_3_times_the_memoryx_of_one(tier, tmp_path):
    counted, files = measure(make_trainer, tier, tmp_path / "one")
    (first, first_files), (second, second_files) = on_ranks(measure, rank_trainer, tier, tmp_path / "two")
    assert max(first) + max(second) <= 1.3 * max(counted)
    assert abs(max(first) - max(second)) < 0.1 * max(counted)
    if tier == "disk":
        assert 0 < sum((first_files | second_files).values()) <= 1.3 * sum(files.values())


def test_frozen_weights_are_held_once(tmp_path):
    (_, first), (_, second) = on_ranks(measure, rank_trainer, "disk", tmp_path, Task, True)
    assert 32 * MIB < sum((first | second).values()) < 56 * MIB


def test_weights_are_shared_again_after_an_edit(tmp_path):
    results = on_ranks(measure, rank_trainer, "host", tmp_path, OneEdit)
    assert sum(counted[-1] for counted, _ in results) < 5.2 * 32.5 * MIB


class Updates(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.elements += args[0].numel() if func is torch.ops.aten.addcdiv_.default else 0
        return func(*args, **(kwargs or {}))


def updated_share():
    module = Task(lambda: MLP(64, 8))
    with Updates() as updates:
        rank_trainer("host", max_steps=1).fit(module, batches())
    return updates.elements / sum(parameter.numel() for parameter in module.parameters())


def test_each_rank_updates_its_share():
    shares = on_ranks(updated_share)
    assert sum(shares) == pytest.approx(1)
    assert min(shares) > 0.4


class Overlapped(Task):
    def on_train_start(self):
        self.model[0].weight.register_hook(self.at_the_last_gradient)

    def at_the_last_gradient(self, _):
        deadline = time.monotonic() + 30
        while len(set(self.all_gather(self.model[-1].weight.grad.sum()).tolist())) > 1:
            assert time.monotonic() < deadline, "the first gradients were not averaged during backward"


def overlapped():
    rank_trainer("host", max_steps=2).fit(Overlapped(wide), batches())


def test_gradients_are_averaged_while_backward_runs():
    on_ranks(overlapped)


class Momentum(Task):
    """A compiled step that writes weights, as MoCo's does."""

    def training_step(self, tokens):
        with torch.no_grad():
            self.model[0].bias.add_(0.01)
        return self.model(tokens)


def compiled():
    results = []
    for path in ("host", "plain"):
        torch.manual_seed(0)
        module = Momentum(lambda: MLP(16, 1))
        module.training_step = torch.compile(module.training_step, backend=raw_writes)
        rank_trainer(path).fit(module, batches())
        results.append(copy_of(module.state_dict()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def raw_writes(graph, inputs):
    """Like Inductor's kernels, which take a minute to build, this code is seen by no dispatch mode."""

    def run(*args):
        with torch._C._DisableTorchDispatch():
            return graph(*args)

    return run


def test_compiled_code_that_writes_weights_takes_effect_once():
    on_ranks(compiled)


def limit_memory(nbytes):
    limit = psutil.Process().memory_info().data + nbytes
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def pretrained(folder, tier):
    trainer = rank_trainer({"memoryx": tier, "memoryx_dir": folder, "device_budget": "64MiB"})
    with torch.device("meta"):
        module = EvaluatedTask(lambda: MLP(2048, 24))
    with peak_growth() as growth:
        with trainer.init_module():
            module.load_state_dict(load_file(folder / "model.safetensors"), assign=True)
        scores = trainer.test(module, batches(2), verbose=False)
    return growth[0], scores


def test_scenario_11_pretrained_weights_load_within_memory_on_several_ranks(tmp_path):
    module = EvaluatedTask(lambda: MLP(2048, 24))  # 384 MiB.
    save_file(module.state_dict(), tmp_path / "model.safetensors")
    growths, scores = zip(*on_ranks(pretrained, tmp_path, "auto"), strict=True)
    assert sum(growths) < 384 * MIB
    assert all(score[0]["loss"] > 0 for score in scores)


def anonymous_bytes():
    return int(re.search(r"RssAnon:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def fit_then_load(folder):
    module = EvaluatedTask(lambda: MLP(2048, 6), lambda module: torch.optim.SGD(module.parameters()))
    trainer = rank_trainer({"memoryx": "disk", "memoryx_dir": folder, "device_budget": "64MiB"}, max_steps=1)
    trainer.fit(module, batches())
    trainer.save_checkpoint(folder / "a.ckpt")
    sizes = [anonymous_bytes()]
    module.register_load_state_dict_post_hook(lambda *_: sizes.append(anonymous_bytes()))
    trainer.test(module, batches(2), ckpt_path=folder / "a.ckpt", verbose=False)
    return sizes[1] - sizes[0]


def test_a_checkpoint_loaded_after_a_fit_goes_to_the_disk_tier(tmp_path):
    assert max(on_ranks(fit_then_load, tmp_path)) < 32 * MIB  # Of 96 MiB.


def too_large():
    module = Task(lambda: MLP(2048, 8))
    rank_trainer("host", max_steps=1).fit(Task(), batches())  # Starts the threads, whose stacks count too.
    limit_memory(200 * MIB)
    rank_trainer("host").fit(module, batches())


def test_scenario_11_a_job_that_cannot_fit_is_told_the_sizes_before_it_starts():
    codes, logs, _ = launch(too_large)
    assert codes == [1, 1]
    for log in logs:
        assert re.search(
            r"needs 6\d\d.\d MiB \(weights 12\d.*\) for the 2 ranks of this node, but only .* is avail", log
        )


def edited_after_a_limited_run(folder):
    module = Task(wide)
    module.on_train_end = lambda: limit_memory(24 * MIB)
    rank_trainer({"memoryx": "disk", "memoryx_dir": folder}, max_steps=1).fit(module, batches())
    weight = module.model[1].weight
    before = weight.sum().item()
    module.trainer.strategy.barrier()
    weight.data.mul_(2 + 2 * rank())
    module.trainer.strategy.barrier()
    return weight.sum().item() / before


def test_weights_are_private_after_a_run_even_under_a_memory_limit(tmp_path):
    assert on_ranks(edited_after_a_limited_run, tmp_path) == [2, 4]
