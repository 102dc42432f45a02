"""Ranks start under each launcher, and end together when one fails."""

import gc
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
from harness import Task, batches
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from ranks import copy_of, free_port, launch, on_ranks, rank, rank_trainer
from torch import nn
from torch.testing._internal.distributed import fake_pg
from zoo import MLP

from lightning_wse.streaming.swarmx import _health

SCRIPT = """
import os, sys
sys.path.insert(0, {tests!r})
import torch
from harness import Task, batches, make_trainer

weights = []
for path, options in ("disk", {{}}), ("plain", {{"strategy": "ddp"}}):
    trainer = make_trainer(path, gradient_clip_val=0.5, accumulate_grad_batches=2, **{ranks}, **options)
    torch.manual_seed(0)
    weights.append((module := Task()).state_dict)
    trainer.fit(module, batches(12))
torch.testing.assert_close(weights[0](), weights[1](), rtol=0, atol=0)
os.write(1, f"rank {{trainer.global_rank}} of {{trainer.world_size}} on node {{trainer.node_rank}}\\n".encode())
"""


def run_together(folder, commands, **ranks):
    (folder / "train.py").write_text(SCRIPT.format(tests=str(Path(__file__).parents[1]), ranks=ranks))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([sys.executable, *command, "train.py"], **options) for command in commands]
    output = "".join(process.communicate(timeout=200)[0] for process in processes)
    assert not any(process.returncode for process in processes), output
    return sorted(line for line in output.splitlines() if line.startswith("rank "))


def test_lightnings_launcher(tmp_path):
    assert run_together(tmp_path, [[]], devices=2) == ["rank 0 of 2 on node 0", "rank 1 of 2 on node 0"]


@pytest.mark.slow
def test_two_nodes_under_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    commands = [[*torchrun, f"--node-rank={node}"] for node in range(2)]
    assert run_together(tmp_path, commands, num_nodes=2) == ["rank 0 of 2 on node 0", "rank 1 of 2 on node 1"]


def slurm(task):
    counts = {"SLURM_NTASKS": 2, "SLURM_NTASKS_PER_NODE": 2, "SLURM_NNODES": 1, "SLURM_JOB_NAME": "train"}
    return counts | {"SLURM_PROCID": task, "SLURM_LOCALID": task, "SLURM_NODEID": 0, "SLURM_JOB_ID": 7}


def trained(**options):
    torch.manual_seed(rank())
    rank_trainer("host", **options).fit(module := Task(), batches())
    return type(module.trainer.strategy.cluster_environment).__name__, module.trainer.world_size, module.losses


def test_under_slurms_variables():
    under_slurm = on_ranks(trained, environment=slurm)
    assert under_slurm == [("SLURMEnvironment", 2, losses) for _, _, losses in on_ranks(trained)]


def alone():
    return trained(devices=1)[1], torch.distributed.is_initialized()


def test_one_device_ignores_the_cluster():
    assert on_ranks(alone, environment=slurm) == [(1, False), (1, False)]


class Failing(Task):
    def __init__(self, where, culprit):
        super().__init__()
        self.where, self.culprit = where, culprit
        self.model[0].weight.register_hook(lambda _: self.fail("backward"))

    def fail(self, where):
        if self.global_step and self.global_rank == self.culprit:
            if self.where == where:
                raise ValueError(f"bad batch in {where}")
            if self.where == "kill":
                os.kill(os.getpid(), signal.SIGKILL)

    def on_train_batch_start(self, *_):
        self.fail("hook")

    def on_fit_end(self):
        self.fail("the end")


def failing(where, culprit, folder=None):
    callbacks = [OnExceptionCheckpoint(folder)] if folder else []
    trainer = rank_trainer("disk", callbacks=callbacks, enable_checkpointing=bool(folder))
    trainer.fit(Failing(where, culprit), batches())


class SlowToSave:
    def __reduce__(self):
        time.sleep(7)
        return int, ()


def failing_and_saving(folder):
    _health.GRACE_SECONDS = 5
    Failing.on_save_checkpoint = lambda self, checkpoint: checkpoint.update(slow=SlowToSave())
    if rank():
        os._exit = lambda code, exit=os._exit: exit(code + (folder / "on_exception.ckpt").exists())
    failing("hook", 0, folder)


@pytest.mark.parametrize(("where", "culprit"), [("hook", 0), ("backward", 1), ("the end", 1)])
def test_every_rank_ends_and_shows_the_error_of_one(where, culprit):
    codes, logs, _ = launch(failing, where, culprit, ranks=3, seconds=60)
    assert codes == [1, 1, 1]
    for number, log in enumerate(logs):
        assert log.rstrip().endswith(f"ValueError: bad batch in {where}")
        assert number == culprit or f"Rank {culprit} failed" in log


@pytest.mark.slow
def test_ranks_end_even_if_the_one_that_failed_waits_for_them_but_not_while_it_saves(tmp_path):
    codes, logs, _ = launch(failing_and_saving, tmp_path, seconds=60)
    assert codes == [1, 2]  # The file was there when rank 1 left.
    assert all("bad batch in hook" in log for log in logs)


def test_the_others_end_when_a_rank_is_killed():
    codes, logs, _ = launch(failing, "kill", 0, seconds=60)
    assert codes == [-signal.SIGKILL, 1]
    assert "Another rank ended without a word" in logs[1]


def caught():
    sockets = []
    for _ in range(4):
        with pytest.raises(ValueError, match="bad batch"):
            failing("backward", rank())
        gc.collect()
        sockets.append(len(psutil.Process().net_connections()))
    assert sockets[-1] <= sockets[1]
    rank_trainer("host").fit(module := Task(), batches())
    return copy_of(module.state_dict())


def test_an_error_on_every_rank_can_be_caught_and_followed_by_another_run():
    torch.testing.assert_close(*on_ranks(caught), rtol=0, atol=0)


def refused():
    with pytest.raises(ValueError, match=r"same model. Rank 0 has 'model.0.weight'.*\(8, .*rank 1 has .*\(9, "):
        rank_trainer("host").fit(Task(lambda: MLP(8 + rank())), batches())
    with pytest.raises(ValueError, match=r"'model.weight' belongs to a lazy module"):
        rank_trainer("host").fit(Task(lambda: nn.LazyLinear(3)), batches())


def test_models_that_cannot_be_replicas_are_refused():
    on_ranks(refused)


def stalled():
    rank_trainer("host").fit(Task(), batches())  # So that the short timeout does not cover starting up.
    module = Task()
    module.on_after_backward = lambda: time.sleep(8 * rank())
    rank_trainer({"timeout": timedelta(seconds=4)}, max_steps=1).fit(module, batches())


@pytest.mark.slow
def test_a_rank_waits_no_longer_than_the_timeout():
    codes, logs, _ = launch(stalled, seconds=60)
    assert codes == [1, 1]
    assert "Timed out waiting 4000ms" in logs[0]


def other_backend():
    torch.distributed.init_process_group("fake", rank=rank(), world_size=2, store=fake_pg.FakeStore())
    with pytest.raises(ValueError, match=r"'gloo' was asked for, but .* already joined a group on .*fake"):
        rank_trainer({"process_group_backend": "gloo"}).fit(Task(), batches())


def test_a_backend_that_can_no_longer_be_chosen_is_refused():
    on_ranks(other_backend)
