"""Replicas on GPUs. NCCL needs a GPU for each rank, so with one GPU two ranks share it and talk through gloo."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import Task, batches
from lightning.pytorch.strategies import DDPStrategy
from ranks import on_ranks, rank_trainer
from zoo import MLP, MODELS

from lightning_wse import WSEStrategy
from lightning_wse.streaming._engine import Engine
from lightning_wse.streaming.swarmx._groups import Groups

pytestmark = pytest.mark.cuda


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.02, momentum=0.9)


class Shrinking(Task):
    def on_train_batch_end(self, *_):
        for parameter in self.parameters():
            parameter.data.mul_(0.99)


def compare(model, task, backend):
    torch.backends.cudnn.allow_tf32 = False
    results = []
    for strategy in (
        DDPStrategy(process_group_backend=backend, find_unused_parameters=True),
        WSEStrategy(process_group_backend=backend, memoryx="host", device_budget="1MiB"),
        WSEStrategy(process_group_backend=backend, memoryx="disk", device_budget="1MiB"),
    ):
        strategy.parallel_devices = [torch.device("cuda", index % torch.cuda.device_count()) for index in range(2)]
        options = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2, "sync_batchnorm": True}
        trainer = rank_trainer("plain", strategy=strategy, accelerator="auto", devices="auto", **options)
        torch.manual_seed(0)
        trainer.fit(module := task(MODELS[model], sgd), batches(12))
        results.append(module.state_dict())
    for streamed in results[1:]:
        torch.testing.assert_close(streamed, results[0], rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize(
    ("model", "task"), [("llama", Task), ("convolutions", Task), ("experts", Task), ("self-editing", Shrinking)]
)
def test_two_ranks_match_ddp(model, task, backend):
    if backend == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    on_ranks(compare, model, task, backend)


def through_nccl():
    device = torch.device("cuda", 0)
    dist.init_process_group("nccl", rank=0, world_size=1, device_id=device)
    model, tokens = MLP(2500, 3).eval(), next(iter(batches())).to(device)
    model.to(device)(tokens).backward()
    expected = [parameter.grad.cpu() for parameter in model.parameters()]
    model.zero_grad()
    engine = Engine(device, tier="host")
    engine.start(model.cpu(), groups=Groups.create(0, timedelta(minutes=1)))
    with engine.computing():
        loss = model(tokens)
    with engine.replica.averaging(), engine.computing():
        loss.backward()
    engine.stop()
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], expected)


def test_gradients_pass_unchanged_through_an_nccl_group_of_one():
    on_ranks(through_nccl, ranks=1)
