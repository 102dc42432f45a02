"""Whatever happens to a save, the previous checkpoint stays good and nothing is left behind."""

import contextlib
import errno
import multiprocessing
import os
import re
import resource
import shutil
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from harness import MIB, Task, batches, make_trainer, train
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_wse._atomic import atomic_write, partial_name


@pytest.fixture(scope="module")
def trainer():
    return train("host").trainer


@pytest.fixture
def previous(trainer, tmp_path):
    """A good checkpoint. The test must leave it as it is, and alone in its folder."""
    path = tmp_path / "a.ckpt"
    trainer.save_checkpoint(path)
    before = path.read_bytes()
    yield path
    assert os.listdir(tmp_path) == ["a.ckpt"]
    assert path.read_bytes() == before


@contextlib.contextmanager
def file_size_limit(nbytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def in_child(action):
    child = multiprocessing.get_context("fork").Process(target=action)
    child.start()
    child.join()
    return child


def killed_saving(trainer, path, after):
    def save():
        # The kernel ends the process, with no chance to tidy up, at the write that passes the limit.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with file_size_limit(after):
            trainer.save_checkpoint(path)

    assert in_child(save).exitcode == -signal.SIGXFSZ


def test_scenario_16_a_kill_during_a_save_leaves_only_the_previous_checkpoint(trainer, previous):
    size = previous.stat().st_size
    for after in (10, size // 2, size - 10):
        killed_saving(trainer, previous, after)
        killed_saving(trainer, previous.with_name("b.ckpt"), after)
    resumed = make_trainer("host", max_epochs=2)
    resumed.fit(Task(), batches(), ckpt_path=previous)
    assert resumed.global_step == 12


@pytest.mark.parametrize("prefix", ["", "dir::file://"], ids=["no unnamed files", "remote"])
def test_scenario_16_partial_files_do_not_pile_up(trainer, prefix, tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE")
    url = f"dir://{{}}::file://{tmp_path}" if prefix else f"{tmp_path}/{{}}"
    for step in range(3):
        killed_saving(trainer, url.format(f"hpc_ckpt_{step}.ckpt"), after=10_000)
        [leftover] = os.listdir(tmp_path)
        assert "ckpt" not in leftover
    alive = partial_name()
    (tmp_path / alive).touch()
    trainer.save_checkpoint(url.format("a.ckpt"))
    assert sorted(os.listdir(tmp_path)) == [alive, "a.ckpt"]
    os.utime(tmp_path / alive, (0, 0))
    trainer.save_checkpoint(url.format("a.ckpt"))
    assert os.listdir(tmp_path) == ["a.ckpt"]


@pytest.mark.parametrize("url", ["{}/a.ckpt", "dir://a.ckpt::file://{}"], ids=["local", "remote"])
def test_a_write_that_fails_names_the_path_the_size_and_the_remedy(trainer, previous, url):
    url = url.format(previous.parent)
    for limit in (10, 100_000, previous.stat().st_size - 10):
        expected = rf"{re.escape(url)}' of \d+\.\d KiB: File too large.* intact.*ulimit -f"
        with pytest.raises(OSError, match=expected), file_size_limit(limit):
            trainer.save_checkpoint(url)


def test_a_full_disk_keeps_the_previous_checkpoint(trainer, tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", f"size={MIB}", "small", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        trainer.save_checkpoint(tmp_path / "a.ckpt")
        before = (tmp_path / "a.ckpt").read_bytes()
        with pytest.raises(OSError, match=r"a\.ckpt' of .* KiB: No space left on device, with .* free") as failure:
            trainer.save_checkpoint(tmp_path / "a.ckpt")
        assert failure.value.errno == errno.ENOSPC
        assert os.listdir(tmp_path) == ["a.ckpt"]
        assert (tmp_path / "a.ckpt").read_bytes() == before
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_state_that_cannot_be_pickled_raises_its_own_error(trainer, previous):
    with pytest.raises(TypeError, match="pickle"):
        trainer.strategy.save_checkpoint({"lines": (line for line in ())}, previous)


def test_ctrl_c_during_a_save_stays_a_keyboard_interrupt(trainer, previous):
    handler = signal.signal(signal.SIGXFSZ, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), file_size_limit(100_000):
            trainer.save_checkpoint(previous)
    finally:
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("unnamed", [True, False])
def test_two_writers_of_one_path_each_write_it_whole(unnamed, tmp_path, monkeypatch):
    if not unnamed:
        monkeypatch.delattr(os, "O_TMPFILE")
    with atomic_write(tmp_path / "a") as slow:
        slow.write(b"first half, ")
        with atomic_write(tmp_path / "a") as fast:
            fast.write(b"another writer's longer content")
        assert (tmp_path / "a").read_bytes() == b"another writer's longer content"
        slow.write(b"second half")
    assert (tmp_path / "a").read_bytes() == b"first half, second half"
    assert os.listdir(tmp_path) == ["a"]


def test_the_file_is_synced_before_it_appears_and_its_folders_after(trainer, tmp_path):
    path, synced = tmp_path / "new" / "a.ckpt", {}

    def watch(frame, event, function):
        if event == "c_call" and function is os.fsync:
            descriptor = frame.f_locals.get("descriptor") or frame.f_locals["file"].fileno()
            synced[os.fstat(descriptor).st_ino] = path.exists()

    sys.setprofile(watch)
    try:
        trainer.save_checkpoint(path)
    finally:
        sys.setprofile(None)
    assert synced == {path.stat().st_ino: False, path.parent.stat().st_ino: True, tmp_path.stat().st_ino: True}


def test_a_link_is_written_through_and_permissions_are_kept(trainer, tmp_path):
    target, link = tmp_path / "elsewhere" / "real.ckpt", tmp_path / "link.ckpt"
    link.symlink_to(target)
    trainer.save_checkpoint(link)
    (tmp_path / "ordinary").touch()
    assert target.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    target.write_bytes(b"old")
    target.chmod(0o640)
    trainer.save_checkpoint(link)
    assert link.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    assert torch.load(target)["global_step"] == 6


def test_a_pipe_is_written_to_and_a_folder_is_refused(trainer, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append((tmp_path / "pipe").read_bytes()), daemon=True)
    reader.start()
    trainer.save_checkpoint(tmp_path / "pipe")
    reader.join()
    assert received[0].startswith(b"PK")
    assert (tmp_path / "pipe").is_fifo()
    with pytest.raises(IsADirectoryError, match="Cannot save the checkpoint"):
        trainer.save_checkpoint(tmp_path)


@pytest.mark.parametrize("save_last", [True, "link"])
def test_model_checkpoint_never_leaves_the_folder_without_a_good_checkpoint(save_last, tmp_path):
    """The folder is looked at after every call into the operating system, which is where a kill could land."""
    states = []

    def watch(frame, event, function):
        if event == "c_return" and getattr(function, "__module__", None) == "posix":
            state = {path.name: path.stat().st_size if path.exists() else 0 for path in tmp_path.glob("*.ckpt")}
            if state not in states[-1:]:
                states.append(state)

    class Watched(ModelCheckpoint):
        def on_train_batch_end(self, *args):
            sys.setprofile(watch)
            try:
                super().on_train_batch_end(*args)
            finally:
                sys.setprofile(None)

    callback = Watched(tmp_path, save_last=save_last, every_n_train_steps=1)
    train("host", data=batches(3), callbacks=[callback], enable_checkpointing=True)
    assert states[0] == {}
    assert sorted(states[-1]) == ["epoch=0-step=3.ckpt", "last.ckpt"]
    whole = 0.99 * states[-1]["last.ckpt"]
    assert all(state and min(state.values()) > whole for state in states[1:])


def test_saving_last_does_not_write_through_an_earlier_runs_link(tmp_path):
    train("host", callbacks=[ModelCheckpoint(tmp_path, "best", save_last="link")], enable_checkpointing=True)
    assert Path(os.readlink(tmp_path / "last.ckpt")).name == "best.ckpt"
    last_only = ModelCheckpoint(tmp_path, save_last=True, save_top_k=0, enable_version_counter=False)
    train("host", data=batches(2), callbacks=[last_only], enable_checkpointing=True)
    assert [torch.load(tmp_path / name)["global_step"] for name in ("best.ckpt", "last.ckpt")] == [6, 2]
