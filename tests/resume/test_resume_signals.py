"""SIGTERM, SLURM's signal to requeue, and kill -9. Each job is a process of its own, which signals only itself."""

import functools
import os
import runpy
import signal
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint, WeightAveraging
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from ranks import launch, on_ranks, rank
from resumable import Busy, Job, Saver, assert_continues, resume_quietly, run, shuffled


class Signal(L.Callback):
    def __init__(self, hook, call, send=lambda: signal.raise_signal(signal.SIGTERM)):
        self.left, self.send = call, send
        setattr(self, hook, self.count)

    def count(self, *_):
        self.left -= 1
        if self.left == -1:
            self.send()


def stopped(build, **options):
    """The module of a run that SIGTERM has ended cleanly."""
    modules = []
    with pytest.raises(SystemExit) as ending:
        run(lambda: modules.append(build()) or modules[0], **options)
    assert not ending.value.code
    return modules[0]


def check_sigterm(folder):
    for index, (hook, call, saving) in enumerate(
        [
            ("on_after_backward", 2, lambda root: {}),
            ("on_validation_batch_start", 2, lambda root: {"enable_checkpointing": True, "logger": True}),
            ("on_train_epoch_end", 0, lambda root: {"enable_checkpointing": True, "callbacks": [last_in(root)]}),
        ]
    ):
        root = folder / str(index)
        options = {"accumulate_grad_batches": 2, "default_root_dir": root, **saving(root)}
        first = stopped(Busy, **options | {"callbacks": [Signal(hook, call), *options.get("callbacks", [])]})
        second = resume_quietly(Busy, "last", **options | saving(root))
        unbroken = run(Busy, "plain", accumulate_grad_batches=2)
        assert 0 < len(first.events) < len(unbroken.events)
        assert_continues(second, unbroken, len(first.events))


def last_in(root):
    return ModelCheckpoint(root / "own", save_last=True, every_n_train_steps=2)


def test_sigterm_saves_where_last_finds_it(tmp_path):
    [code], [log], _ = launch(check_sigterm, tmp_path, ranks=1)
    assert code == 0, log
    for path in ("0/checkpoints", "1/lightning_logs", "2/own"):
        assert f"saved {tmp_path / path / 'last-sigterm.ckpt'}" in log


def check_sigterm_while_averaged_weights_are_validated(folder):
    def averaging(*callbacks):
        return {"callbacks": [WeightAveraging(), *callbacks], "default_root_dir": folder}

    first = stopped(Busy, **averaging(Signal("on_validation_batch_start", 2)))
    assert_continues(resume_quietly(Busy, "last", **averaging()), run(Busy, "plain", **averaging()), len(first.events))


def test_sigterm_waits_while_the_weights_and_their_average_have_changed_places(tmp_path):
    on_ranks(check_sigterm_while_averaged_weights_are_validated, tmp_path, ranks=1)


class Ending(Busy):
    def on_train_end(self):
        self.nudge("train end", self.trainer.callback_metrics["train"].item())


class Stop(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 3


def check_sigterm_as_training_ends(folder):
    for index, (hook, call, callbacks, limit) in enumerate(
        [
            ("on_train_batch_end", 5, lambda: [WeightAveraging()], {"max_epochs": 1}),
            ("on_train_batch_end", 2, list, {"max_steps": 3}),
            ("on_train_batch_end", 2, lambda: [Stop()], {}),
            ("on_validation_end", 2, lambda: [EarlyStopping("validation", 100, patience=1)], {"max_epochs": 4}),
        ]
    ):
        options = {"default_root_dir": folder / str(index), **limit}
        first = stopped(Ending, callbacks=[Signal(hook, call), *callbacks()], **options)
        second = resume_quietly(Ending, "last", callbacks=callbacks(), **options)
        assert_continues(second, run(Ending, "plain", callbacks=callbacks(), **options), len(first.events))


def check_last_after_finishing(folder):
    def saving(*callbacks):
        return {"callbacks": [*callbacks, ModelCheckpoint(folder)], "enable_checkpointing": True}

    stopped(Ending, **saving(Signal("on_train_batch_end", 1)))
    # Another run in the same folder leaves the file alone.
    run(Ending, **saving(), max_epochs=1)
    with pytest.warns(UserWarning, match=r"last-sigterm\.ckpt, but .*step=6\.ckpt is newer"):
        finished = run(Ending, resume="last", **saving())
    assert finished.events[0][:2] == (0, 2)
    assert_continues(resume_quietly(Ending, "last", **saving()), finished, -1)


def check_the_end_of_training(folder):
    check_sigterm_as_training_ends(folder)
    check_last_after_finishing(folder / "finished")


def test_a_restart_ends_as_the_run_would_have_and_last_is_not_left_behind(tmp_path):
    on_ranks(check_the_end_of_training, tmp_path, ranks=1)


def check_sigterm_to_the_group(folder):
    os.setsid()
    workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    build = functools.partial(Busy, lambda: shuffled(augment=True, **workers), lambda: shuffled(4, **workers))
    sender = Signal("on_before_optimizer_step", 8, lambda: os.killpg(0, signal.SIGTERM))
    first = stopped(build, callbacks=[sender], default_root_dir=folder)
    assert_continues(resume_quietly(build, "last", default_root_dir=folder), run(build, "plain"), len(first.events))


def test_workers_outlive_a_sigterm_to_the_whole_group(tmp_path):
    on_ranks(check_sigterm_to_the_group, tmp_path, ranks=1)


def check_requeue(folder):
    (folder / "scontrol").write_text(f'#!/bin/sh\necho "$@" > {folder}/requeued\n')
    (folder / "scontrol").chmod(0o755)
    os.environ.update(PATH=f"{folder}:{os.environ['PATH']}", SLURM_JOB_ID="7")

    class Interrupted(Busy):
        def on_train_start(self):
            sender = Signal("unused", 3, lambda: signal.raise_signal(signal.SIGUSR1))
            self.trainer.optimizers[0].register_step_post_hook(sender.count)

    unbroken = run(Interrupted, "disk", plugins=SLURMEnvironment(), default_root_dir=folder)
    resumed = resume_quietly(Busy, "hpc", default_root_dir=folder)
    assert resumed.events[0][:2] == (0, 4)
    assert_continues(resumed, unbroken, len(unbroken.events) - len(resumed.events))


def test_the_signal_to_requeue_waits_for_the_end_of_the_step(tmp_path):
    on_ranks(check_requeue, tmp_path, ranks=1)
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"


class Shard:
    """A stateful loader whose state differs between ranks."""

    def __init__(self, rank):
        self.next = 100 * (rank + 1)

    def __len__(self):
        return 6

    def __iter__(self):
        for _ in range(6):
            self.next += 1
            yield torch.tensor([[-1, self.next / 100, 0, 0]])

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Normalized(Busy):
    """Each rank has its own random state, data, running statistics and unfinished gradients."""

    def __init__(self):
        super().__init__(lambda: [shuffled(24, augment=True), Shard(self.global_rank)])
        self.net[1] = torch.nn.Sequential(torch.nn.BatchNorm1d(8), self.net[1])

    def setup(self, stage):
        if self.trainer.ckpt_path is None:
            torch.manual_seed(10 + self.global_rank)

    def log(self, *args, **kwargs):
        super().log(*args, **kwargs, sync_dist=True)

    def nudge(self, name, *details):
        self.events.append((name, self.current_epoch, self.global_step, *details, torch.rand(()).item()))


def check_two_ranks(folder):
    options = {"devices": 2, "accumulate_grad_batches": 2, "default_root_dir": folder}
    saver = Saver(folder, "on_train_batch_end")
    unbroken = run(Normalized, callbacks=[saver], **options)
    for checkpoint, start in (saver.saved[2], saver.saved[7]):
        assert_continues(resume_quietly(Normalized, checkpoint, **options), unbroken, start)
    for signalled in ({1}, {0, 1}):
        first = stopped(Normalized, callbacks=[Signal("on_after_backward", 8)] * (rank() in signalled), **options)
        assert first.trainer.global_step == 4
        assert_continues(resume_quietly(Normalized, "last", **options), unbroken, len(first.events))
    return [row[0] for event in unbroken.events if event[0] == 0 for row in event[2][:2]]


def test_scenario_18_two_ranks_continue_and_stop_together_and_scenario_14_one_takes_over(tmp_path):
    rows = on_ranks(check_two_ranks, tmp_path)
    assert sorted(rows[0] + rows[1]) == list(range(24))
    with pytest.warns(UserWarning, match="not exact: it was saved by 2 ranks and this run has 1") as caught:
        resumed = run(Normalized, resume=tmp_path / "3.ckpt", accumulate_grad_batches=2, max_epochs=1)
    assert sum("exact" in str(each.message) or "resumable" in str(each.message) for each in caught) == 1
    # Two steps had used 16 of the 24 samples.
    assert [event[1] for event in resumed.events if event[0] == 0] == [2, 2, 3, 3]


class Large(Job):
    """Too large for every rank's unfinished gradients to go into a checkpoint."""

    def __init__(self):
        super().__init__(lambda: shuffled(16))
        self.unused = torch.nn.Parameter(torch.zeros(9_000_000))


def fail():
    raise RuntimeError("crash")


def check_two_ranks_that_fail(folder):
    options = {"devices": 2, "accumulate_grad_batches": 2, "max_epochs": 1}
    unbroken = run(Large, "plain", **options, strategy=DDPStrategy(find_unused_parameters=True))
    callbacks = [Signal("on_train_batch_end", 2, fail), OnExceptionCheckpoint(folder)]
    with pytest.raises(RuntimeError, match="crash"):
        run(Large, callbacks=callbacks, enable_checkpointing=True, **options)
    with warnings.catch_warnings(record=True) as caught:
        assert_continues(run(Large, resume=folder / "on_exception.ckpt", **options), unbroken, 2)
    return [str(each.message) for each in caught if "not exact" in str(each.message)]


def test_two_ranks_that_fail_inside_a_large_accumulation_begin_it_again(tmp_path):
    [message], others = on_ranks(check_two_ranks_that_fail, tmp_path)
    assert "the batches since the last optimizer step are run again" in message
    assert not others


def short_campaign(folder):
    campaign = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "faults.py"))["main"]
    return campaign(["--kills=4", "--epochs=2", "--width=64", "--workers=1", f"--dir={folder}"])


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_weights(tmp_path):
    [result] = on_ranks(short_campaign, tmp_path, ranks=1)
    assert result["kills"] == 4
    assert result["identical"] == {"unbroken": True, "plain": True}
