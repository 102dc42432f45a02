"""Runs a function on several real ranks, which meet on loopback."""

import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import socket
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
from harness import make_trainer
from lightning.pytorch.strategies import DDPStrategy


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _context():
    # Ranks are forked from a server that has imported everything once, which saves ten seconds a launch.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ranks", "torch._dynamo"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(str(folder) for folder in Path(__file__).parents[:2]))
        patch.setenv("OMP_NUM_THREADS", "1")
        multiprocessing.forkserver.ensure_running()
    return context


def _rank(function, args, environment, output):
    os.environ.update(environment)
    os.dup2(os.open(f"{output}.log", os.O_WRONLY | os.O_CREAT), 2)
    try:
        Path(output).write_bytes(pickle.dumps(function(*args)))
    except Exception:
        traceback.print_exc()
        os._exit(1)


def launch(function, *args, ranks=2, nodes=1, environment=None, seconds=120):
    """The exit code, standard error and result of ``function(*args)`` on each rank. It must be a module's own."""
    context, port, devices = _context(), free_port(), ranks // nodes
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "TEST_NODES": nodes}
    with tempfile.TemporaryDirectory() as folder:
        outputs, processes = [Path(folder, str(rank)) for rank in range(ranks)], []
        for rank, output in enumerate(outputs):
            own = environment(rank) if environment else {"LOCAL_RANK": rank % devices, "NODE_RANK": rank // devices}
            variables = {key: str(value) for key, value in (common | own).items()}
            variables |= {"TEST_DEVICES": str(devices), "TEST_RANK": str(rank)}
            processes.append(context.Process(target=_rank, args=(function, args, variables, output)))
            processes[-1].start()
        deadline = time.monotonic() + seconds
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [process for process in processes if process.is_alive()]
        for process in hung:
            process.kill()
        logs = [Path(f"{output}.log").read_text() for output in outputs]
        assert not hung, "\n".join(logs)
        results = [pickle.loads(output.read_bytes()) if output.exists() else None for output in outputs]
        return [process.exitcode for process in processes], logs, results


def on_ranks(function, *args, **options):
    """What ``function(*args)`` returns on each rank."""
    codes, logs, results = launch(function, *args, **options)
    assert not any(codes), "\n".join(logs)
    return results


def rank():
    return int(os.environ["TEST_RANK"])


def rank_trainer(path, **options):
    """Inside ``on_ranks``: like ``make_trainer``, where "plain" is DDP."""
    options = {"devices": int(os.environ["TEST_DEVICES"]), "num_nodes": int(os.environ["TEST_NODES"]), **options}
    if path == "plain":
        options.setdefault("strategy", DDPStrategy(find_unused_parameters=True))
    return make_trainer(path, **options)


def copy_of(state):
    return {name: tensor.detach().cpu().clone() for name, tensor in state.items() if isinstance(tensor, torch.Tensor)}
