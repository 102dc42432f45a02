"""What cannot stream is named before the first step."""

import functools

import pytest
import torch
from harness import Task, assert_same, make_trainer, train
from lightning.pytorch.plugins import BitsandbytesPrecision, DeepSpeedPrecision, FSDPPrecision
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from parity import group_of_one
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from zoo import MLP

from lightning_wse.plugin._refusals import check_model, check_optimizer, check_precision


class Quantizing(BitsandbytesPrecision):
    def __init__(self):
        """The real one needs the library."""


@pytest.mark.parametrize("kind", [DeepSpeedPrecision, FSDPPrecision])
def test_the_precision_plugin_of_another_strategy_is_refused(kind):
    with pytest.raises(MisconfigurationException, match=f"{kind.__name__}: .*precision="):
        make_trainer("host", plugins=kind("bf16-mixed"))


def test_bitsandbytes_is_refused():
    # Lightning refuses it on a CPU before the strategy is asked.
    with pytest.raises(MisconfigurationException, match=r"Quantizing: it quantizes.*bf16-true"):
        check_precision(Quantizing())


WRAPPERS = {
    "DistributedDataParallel": DistributedDataParallel,
    "FullyShardedDataParallel": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
    "DTensor": lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (1,))),
}


@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize("late", [False, True], ids=["constructor", "configure_model"])
@pytest.mark.parametrize("name", WRAPPERS)
@group_of_one()
def test_a_wrapped_or_sharded_model_is_refused(name, late):
    class Wrapped(Task):
        def configure_model(self):
            self.model = WRAPPERS[name](self.model)

    build = Wrapped if late else lambda: Task(lambda: WRAPPERS[name](MLP()))
    with pytest.raises(MisconfigurationException, match=rf"{name} .*\.model.*Remove .* devices="):
        train("disk", build)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_works_on_a_cpu_and_is_refused_on_a_gpu():
    def build():
        task = Task()
        task.model[1] = torch.jit.script(task.model[1])
        return task

    streamed = train("disk", build)
    assert_same(streamed, train("plain", build))
    with pytest.raises(MisconfigurationException, match=r"TorchScript module Task.model.1 on a GPU.*original"):
        check_model(streamed, torch.device("cuda"))


class FusedAdam(torch.optim.Adam):
    __module__ = "deepspeed.ops.adam.fused_adam"


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (functools.partial(torch.optim.AdamW, capturable=True), r"AdamW\(capturable=True\).*Leave it out"),
        (FusedAdam, "FusedAdam: it has only CUDA kernels.*torch.optim"),
    ],
)
def test_an_optimizer_that_needs_a_gpu_is_refused(kind, message):
    with pytest.raises(MisconfigurationException, match=message):
        train("copy", lambda: Task(MLP, lambda task: kind(task.parameters())))


@group_of_one()
def test_the_zero_redundancy_optimizer_works_on_a_cpu_and_is_refused_on_a_gpu():
    def build():
        return Task(MLP, lambda task: ZeroRedundancyOptimizer(task.parameters(), torch.optim.AdamW))

    streamed = train("disk", build)
    assert_same(streamed, train("plain", build))
    with pytest.raises(MisconfigurationException, match=r"ZeroRedundancyOptimizer on a GPU.*optimizer_class"):
        check_optimizer(streamed.trainer.optimizers[0], torch.device("cuda"))
