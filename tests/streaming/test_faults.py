"""Too little room, unusable folders, failing disks and sudden ends."""

import contextlib
import gc
import os
import re
import resource
import shutil
import signal
import subprocess
import threading
import time
import weakref

import lightning as L
import psutil
import pytest
import torch
from harness import (
    MIB,
    PATHS,
    Task,
    assert_same,
    batches,
    make_trainer,
    on_disk,
    python_command,
    reopen_scratch,
    scratch_mappings,
    train,
)
from torch import nn
from zoo import MLP

from lightning_wse import MemoryXError
from lightning_wse.streaming._engine import Engine


@contextlib.contextmanager
def limited(kind, value):
    previous = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, previous)


def with_spare_memory(nbytes):
    return limited(resource.RLIMIT_DATA, psutil.Process().memory_info().data + nbytes)


def endless_history(task):
    return torch.optim.LBFGS(task.parameters(), history_size=10**10)


@pytest.mark.parametrize(
    ("tier", "message"),
    [
        ("host", r"host memory: this run needs [\d.]+ TiB \(weights 253.5 KiB, .*only [\d.]+ .iB.*memoryx='disk'"),
        ("disk", r"disk space in '.*': this run needs [\d.]+ TiB .*only [\d.]+ .iB is available\. .*memoryx_dir"),
        ("auto", r"disk space .*needs [\d.]+ TiB .*and [\d.]+ .iB of host memory.*memoryx_dir"),
    ],
)
def test_state_that_cannot_fit_is_refused_before_training(tier, message):
    module = Task(MLP, endless_history)
    before = {name: value.clone() for name, value in module.state_dict().items()}
    with pytest.raises(MemoryXError, match=message):
        make_trainer({"memoryx": tier}).fit(module, batches())
    assert not module.losses
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("tier", ["auto", "host", "disk"])
def test_a_weight_that_cannot_fit_is_refused_at_birth(tier):
    with pytest.raises(MemoryXError, match=r"needs 3638.0 TiB more"), make_trainer({"memoryx": tier}).init_module():
        nn.Embedding(10**9, 10**6)


def test_auto_takes_the_disk_when_memory_is_short_and_host_is_refused(tmp_path):
    def build():
        return Task(lambda: MLP(2048, 10))  # 640 MiB of state.

    train("disk", data=batches(1))  # Starts the threads, whose stacks count against the limit.
    with with_spare_memory(600 * MIB):
        streamed = train({"memoryx_dir": tmp_path}, build, data=batches(1))
        with pytest.raises(MemoryXError, match="Not enough host memory"):
            train({"memoryx": "host"}, build)
    assert on_disk(streamed.parameters(), tmp_path)
    assert_same(streamed, train("plain", build, data=batches(1)))


def test_auto_takes_host_memory_when_the_state_fits(tmp_path):
    module = train({"memoryx_dir": tmp_path})
    assert not scratch_mappings(tmp_path)
    assert_same(module, train("plain"))


def test_a_limit_on_file_size_is_an_error_and_not_a_signal():
    with limited(resource.RLIMIT_FSIZE, 16 * MIB), pytest.raises(MemoryXError, match="File too large"):
        train("disk", lambda: Task(lambda: MLP(2048, 2)), born=False)


def test_scratch_files_are_not_sparse(tmp_path):
    module = train(PATHS["disk"] | {"memoryx_dir": tmp_path})
    files = [os.fstat(descriptor) for descriptor in reopen_scratch(tmp_path)]
    assert on_disk(module.parameters(), tmp_path)
    assert all(file.st_blocks * 512 >= file.st_size for file in files)


@pytest.mark.parametrize("tier", ["auto", "disk"])
@pytest.mark.parametrize("place", ["file", "file/below", "/proc/memoryx"])
def test_an_unusable_folder_is_named_before_any_work(place, tier, tmp_path):
    (tmp_path / "file").write_text("kept")
    folder = tmp_path / place
    with pytest.raises(MemoryXError, match=f"cannot write in '{re.escape(str(folder))}'.*memoryx_dir"):
        train({"memoryx": tier, "memoryx_dir": folder}, born=False)
    assert (tmp_path / "file").read_text() == "kept"


def test_a_folder_in_memory_is_pointed_out():
    with pytest.warns(UserWarning, match="saves no RAM"):
        train({"memoryx": "disk", "memoryx_dir": "/dev/shm"})


@pytest.mark.parametrize("copy", [False, True], ids=["read-ahead", "upload"])
def test_a_disk_error_reaches_the_caller(copy, tmp_path):
    engine = Engine(torch.device("cpu"), tier="disk", folder=tmp_path, budget=128 * MIB, copy=copy)
    with engine.building():
        layers = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(3)))
    x = torch.ones(1, 2048)
    engine.start(layers)
    for _ in range(2):
        layers(x)
    engine.stop()
    # Only the last layer is lost, and only a background thread gets as far as that one.
    lost = [start <= layers[2].weight.data_ptr() < end for start, end, _ in scratch_mappings(tmp_path)]
    for is_lost, descriptor in zip(lost, reopen_scratch(tmp_path), strict=True):
        if is_lost:
            os.ftruncate(descriptor, 0)

    def run_first_layers():
        engine.start(layers)
        try:
            layers[:2](x)
        finally:
            engine.stop()

    with pytest.raises(MemoryXError, match="cannot use its scratch file"):
        run_first_layers()
    assert not streaming_threads()


def streaming_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("wse-")]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("hook", ["on_fit_start", "on_before_zero_grad", "on_after_backward", "on_train_end"])
def test_the_model_is_an_ordinary_one_after_a_failed_fit(hook, path):
    def fail(*_):
        raise ZeroDivisionError

    trainer = make_trainer(path, callbacks=L.pytorch.callbacks.LambdaCallback(**{hook: fail}))
    with trainer.init_module():
        module = Task()
    with pytest.raises(ZeroDivisionError):
        trainer.fit(module, batches())
    assert not streaming_threads()
    assert not torch.overrides._get_current_function_mode_stack()
    assert not torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    assert not any(weight._post_accumulate_grad_hooks or weight._backward_hooks for weight in module.parameters())
    module(next(iter(batches()))).backward()
    assert all(weight.grad.isfinite().all() for weight in module.parameters())


def test_a_ctrl_c_that_lands_in_a_weak_reference_callback_still_stops_the_run():
    def interrupt(*_):
        weakref.finalize(torch.ones(1), signal.raise_signal, signal.SIGINT)

    module, handler = Task(), signal.signal(signal.SIGINT, signal.default_int_handler)
    trainer = make_trainer("disk", callbacks=L.pytorch.callbacks.LambdaCallback(on_train_batch_end=interrupt))
    try:
        with pytest.raises(SystemExit):
            trainer.fit(module, batches())
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(module.losses) == 1


def test_scratch_space_is_freed_with_the_model(tmp_path):
    module = train(PATHS["disk"] | {"memoryx_dir": tmp_path})
    assert scratch_mappings(tmp_path)
    assert not os.listdir(tmp_path)
    del module
    gc.collect()
    assert not scratch_mappings(tmp_path)


@pytest.mark.slow
def test_kill_9_leaves_no_scratch_behind(tmp_path):
    source = f"""
        from harness import *
        class Report(L.Callback):
            def on_train_batch_end(self, *_):
                print("training", flush=True)
        path = {{"memoryx": "disk", "memoryx_dir": {str(tmp_path)!r}}}
        train(path, lambda: Task(lambda: MLP(2048, 16)), max_epochs=100, callbacks=Report())
    """
    with subprocess.Popen(python_command(source), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "training\n"
            held = sum(end - start for start, end, _ in scratch_mappings(tmp_path, process.pid))
            free = shutil.disk_usage(tmp_path).free
        finally:
            process.kill()
    assert held > 1000 * MIB
    assert not os.listdir(tmp_path)
    deadline = time.monotonic() + 60
    while shutil.disk_usage(tmp_path).free < free + held / 2:
        assert time.monotonic() < deadline
        time.sleep(0.1)
