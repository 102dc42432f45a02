"""Compares a piece of user code under streaming with the same code under plain Lightning."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from harness import assert_same

each_path = pytest.mark.parametrize("path", ["host", "disk", "copy"])
# For the slower tests. On the host tier a CPU computes in place, so little differs from a plain run.
each_moving_path = pytest.mark.parametrize("path", ["disk", "copy"])


@functools.cache
def plain_run(run, *options):
    return run("plain", *options)


def matches_plain(run, path, *options, exact=True):
    """``run(path, *options)`` returns a trained module. What it appends to ``losses`` is compared too."""
    streamed = run(path, *options)
    assert streamed.losses
    assert_same(streamed, plain_run(run, *options), exact)
    return streamed


def sgd(module):
    return torch.optim.SGD([each for each in module.parameters() if each.requires_grad], lr=0.05, momentum=0.9)


@contextlib.contextmanager
def group_of_one():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
