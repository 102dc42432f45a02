"""Scores under the strategies that shard a model, against lm-eval's own HFLM."""

import functools

import lightning as L
import pytest
import torch
from eval_parts import Module, reference, save_model, tokens, write_tasks
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from ranks import launch, on_ranks, rank, rank_trainer
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_wse.callbacks import EleutherEvalHarness

TASKS = ["choice", "rolling", "writing"]


def is_block(module):
    return type(module).__name__.endswith("DecoderLayer")


class CpuFSDP(FSDPStrategy):
    """Lightning's own names a GPU as the device."""

    def _setup_model(self, model):
        policy = functools.partial(lambda_auto_wrap_policy, lambda_fn=is_block)
        return FullyShardedDataParallel(model, device_id=self.root_device, auto_wrap_policy=policy, **self.kwargs)


class Sharded(Module):
    def configure_model(self):
        if self.how == "fsdp" or getattr(self, "is_sharded", False):
            return
        self.is_sharded, blocks = True, [*filter(is_block, self.modules())]
        assert blocks
        if self.how == "tensor":
            plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
            for block in blocks:
                parallelize_module(block.mlp, self.device_mesh["tensor_parallel"], plan)
        else:
            for module in (*blocks, self.inner):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        inputs = {"input_ids": batch, "labels": batch}
        if hasattr(self.inner, "generate"):
            loss = self.inner(**inputs).loss
        else:
            loss = self.inner(inputs | {"attention_mask": torch.ones_like(batch)})
        self.losses.append(loss.item())
        return loss


def run(how, implementation, source, root, callbacks, fn):
    L.seed_everything(0)
    sizes = (1, 2) if how == "tensor" else (2, 1)
    strategy = CpuFSDP() if how == "fsdp" else ModelParallelStrategy(*sizes)
    options = {"default_root_dir": root, "max_steps": 4, "limit_val_batches": 1, "inference_mode": False}
    trainer = rank_trainer("plain", strategy=strategy, callbacks=callbacks, **options)
    module = Sharded(source, implementation)
    module.how, module.losses = how, []
    getattr(trainer, fn)(module, tokens())
    return module.losses, {key: float(value) for key, value in trainer.callback_metrics.items()}


def scored_and_trained(folder, *where):
    def harness(**options):
        return [EleutherEvalHarness({"tasks": TASKS, "include_path": folder, "limit": 3}, **options)]

    scores = run(*where, harness(), "validate")[1]
    return scores, run(*where, harness(every_n_steps=2), "fit")[0], run(*where, [], "fit")[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "implementation"),
    [
        ("fsdp", "plain"),
        ("fully_shard", "native"),
        pytest.param("fsdp", "native", marks=pytest.mark.slow),
        pytest.param("fully_shard", "plain", marks=pytest.mark.slow),
        pytest.param("tensor", "plain", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow_after_first
def test_scores_are_right_and_training_goes_on_exactly(tmp_path, how, implementation):
    model, folder = save_model(tmp_path / "model"), write_tasks(tmp_path / "tasks")
    expected = reference(model, folder, TASKS, limit=3)["results"]
    for scores, losses, plain in on_ranks(scored_and_trained, folder, how, implementation, model, tmp_path):
        assert losses == plain
        for task, metric in (("choice", "acc"), ("rolling", "bits_per_byte"), ("writing", "exact_match")):
            assert scores[f"eleuther_0/{task}/{metric}"] == pytest.approx(expected[task][f"{metric},none"], rel=1e-4)


def fail_in_a_pass(folder, *where):
    def fail(module, args):
        if rank() == 1 and is_block(module):
            raise MemoryError("on purpose")

    torch.nn.modules.module.register_module_forward_pre_hook(fail)
    run(*where, [EleutherEvalHarness({"tasks": "choice", "include_path": folder})], "validate")


@pytest.mark.slow
def test_an_error_in_one_ranks_pass_ends_both(tmp_path):
    model, folder = save_model(tmp_path / "model"), write_tasks(tmp_path / "tasks")
    codes, logs, _ = launch(fail_in_a_pass, folder, "fully_shard", "plain", model, tmp_path)
    assert all(codes)
    assert "on purpose" in logs[1]
