"""A checkpoint from any moment of a run continues it, with nothing skipped and nothing repeated."""

import functools
from datetime import timedelta

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from resumable import Busy, Job, Saver, assert_continues, check_resumes, resume_quietly, run, shuffled

HOOKS = ("on_train_epoch_start", "on_train_batch_end", "on_validation_end", "on_train_epoch_end")


class Crash(L.Callback):
    def __init__(self, hook, call):
        self.left = call
        setattr(self, hook, self.count)

    def count(self, *_):
        self.left -= 1
        if self.left < 0:
            raise RuntimeError("crash")


def assert_joins(first, second, unbroken):
    assert first.events == unbroken.events[: len(first.events)]
    assert_continues(second, unbroken, len(first.events))


@pytest.mark.parametrize("path", ["host", "disk", "copy"])
def test_scenario_18_a_shuffled_epoch_with_dropout_continues(tmp_path, path):
    unbroken = run(Job, "plain")
    first = run(
        Job, path, max_steps=4, enable_checkpointing=True, callbacks=[ModelCheckpoint(tmp_path, save_last=True)]
    )
    second = resume_quietly(Job, tmp_path / "last.ckpt", path)
    assert_joins(first, second, unbroken)
    epoch = [row[0] for event in first.events + second.events if event[0] == 0 for row in event[2]]
    assert sorted(epoch) == list(range(12)) != epoch


def test_scenario_19_a_schedule_over_the_estimated_steps_continues(tmp_path):
    class OneCycle(Job):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            total = self.trainer.estimated_stepping_batches
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=total)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    check_resumes(tmp_path, OneCycle, pick=(2, 5, 8))


@pytest.mark.parametrize(
    ("options", "pick"),
    [
        ({}, (0, 6, 7, 8, 9, 17)),
        ({"val_check_interval": 3, "accumulate_grad_batches": 4}, None),
        ({"max_epochs": -1, "max_steps": 9}, (6, 7, 8, 9, 12)),
    ],
    ids=["by epoch", "accumulating", "by step"],
)
def test_every_hook_is_a_place_to_resume_from(tmp_path, options, pick):
    check_resumes(tmp_path, Busy, HOOKS, pick, **options)


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_validation_start", "on_validation_batch_end"])
def test_a_batch_or_validation_that_had_begun_is_run_again(tmp_path, hook):
    check_resumes(tmp_path, Busy, (hook,), (1, 2), val_check_interval=3, accumulate_grad_batches=2)


def test_the_modules_own_hooks_can_save(tmp_path):
    saver = Saver(tmp_path)

    class Saving(Busy):
        def on_validation_epoch_end(self):
            if not self.trainer.sanity_checking:
                self.nudge("validation epoch end")
            saver.save(self.trainer, self)

        def on_train_epoch_end(self):
            super().on_train_epoch_end()
            saver.save(self.trainer, self)

    unbroken = run(Saving)
    for checkpoint, start in list(saver.saved):
        assert_continues(resume_quietly(Saving, checkpoint), unbroken, start)


@pytest.mark.parametrize(
    "when",
    [
        {"every_n_train_steps": 3},
        {"every_n_epochs": 1},
        {"monitor": "validation", "save_on_train_epoch_end": False},
        {"train_time_interval": timedelta(microseconds=1)},
    ],
    ids=lambda when: next(iter(when)),
)
def test_model_checkpoint_saves_the_same_files_after_a_resume(tmp_path, when):
    def saving(folder):
        callback = ModelCheckpoint(tmp_path / folder, "{step:02}", save_top_k=-1, **when)
        return {"callbacks": [callback], "enable_checkpointing": True, "accumulate_grad_batches": 2}

    unbroken = run(Busy, **saving("unbroken"))
    first, *later = sorted((tmp_path / "unbroken").iterdir())
    resumed = resume_quietly(Busy, first, **saving("resumed"))
    assert_continues(resumed, unbroken, len(unbroken.events) - len(resumed.events))
    assert sorted(path.name for path in (tmp_path / "resumed").iterdir()) == [path.name for path in later]


@pytest.mark.parametrize("steps", [4, 6, 8])
def test_a_save_after_max_steps_continues(tmp_path, steps):
    first = run(Job, max_steps=steps)
    torch.rand(3)
    first.trainer.save_checkpoint(tmp_path / "end.ckpt")
    assert_joins(first, resume_quietly(Job, tmp_path / "end.ckpt", max_steps=11), run(Job, "plain", max_steps=11))


def test_the_validation_that_stopping_adds_leaves_no_trace(tmp_path):
    class Validated(Job):
        val_dataloader, validation_step = Busy.val_dataloader, Busy.validation_step

    class Stop(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            trainer.should_stop = batch_idx == 2

    options = {"accumulate_grad_batches": 2}
    first = run(Validated, callbacks=[Stop()], **options)
    first.trainer.save_checkpoint(tmp_path / "end.ckpt")
    assert_joins(first, resume_quietly(Validated, tmp_path / "end.ckpt", **options), run(Validated, "plain", **options))


def test_a_finished_run_can_be_resumed_saved_and_extended(tmp_path):
    first = run(Busy, max_epochs=1)
    first.trainer.save_checkpoint(tmp_path / "a.ckpt")
    idle = resume_quietly(Busy, tmp_path / "a.ckpt", max_epochs=1)
    idle.trainer.save_checkpoint(tmp_path / "b.ckpt")
    assert idle.events == []
    assert_joins(first, resume_quietly(Busy, tmp_path / "b.ckpt"), run(Busy, "plain"))


@pytest.mark.parametrize(
    ("hook", "call"),
    [
        ("on_train_batch_start", 3),
        ("on_after_backward", 7),
        ("on_before_optimizer_step", 1),
        ("on_train_batch_end", 2),
        ("on_validation_batch_end", 3),
        ("on_train_epoch_end", 0),
    ],
)
def test_a_save_after_an_exception_continues(tmp_path, hook, call):
    # A sum of gradients that was spoilt is begun again, with its hooks.
    build = Job if hook in ("on_after_backward", "on_before_optimizer_step") else Busy
    options = {"accumulate_grad_batches": 2, "enable_checkpointing": True, "default_root_dir": tmp_path}
    savers = [OnExceptionCheckpoint(tmp_path), ModelCheckpoint(tmp_path, "m", save_on_exception=True, every_n_epochs=0)]
    with pytest.raises(RuntimeError, match="crash"):
        run(build, callbacks=[Crash(hook, call), *savers], **options)
    unbroken = run(build, "plain", accumulate_grad_batches=2)
    for name in ("on_exception.ckpt", "m.ckpt"):
        resumed = resume_quietly(build, tmp_path / name, accumulate_grad_batches=2)
        assert_continues(resumed, unbroken, len(unbroken.events) - len(resumed.events))


def test_a_save_from_inside_the_update_is_reported(tmp_path):
    class Failing(Job):
        def on_train_start(self):
            self.trainer.optimizers[0].register_step_post_hook(Crash("unused", 2).count)

    with pytest.raises(RuntimeError, match="crash"):
        run(Failing, callbacks=[OnExceptionCheckpoint(tmp_path)], enable_checkpointing=True)
    with pytest.warns(UserWarning, match="not exact: it was saved in the middle of an optimizer step"):
        run(Job, resume=tmp_path / "on_exception.ckpt")


def test_a_run_resumed_at_every_chance_matches(tmp_path):
    build = functools.partial(Busy, lambda: shuffled(6, augment=True))
    options = {"accumulate_grad_batches": 2}
    unbroken, checkpoint, start = run(build, "plain", **options), None, 0
    for attempt in range(100):
        (tmp_path / str(attempt)).mkdir()
        saver = Saver(tmp_path / str(attempt), *HOOKS)
        assert_continues(resume_quietly(build, checkpoint, callbacks=[saver], **options), unbroken, start)
        if not saver.saved:
            break
        checkpoint, start = saver.saved[0][0], start + saver.saved[0][1]
    assert attempt == 12


class Manual(Job):
    """Two optimizers, one of which sums the gradients of three batches."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers()[: 1 + (batch_idx % 3 == 2)]:
            optimizer.step()
            optimizer.zero_grad()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first, second = (torch.optim.AdamW(self.net[index].parameters(), lr=0.02) for index in (0, 2))
        return [first, second], [torch.optim.lr_scheduler.ExponentialLR(first, 0.5)]


def test_manual_optimization_continues(tmp_path):
    check_resumes(tmp_path, Manual, ("on_train_batch_end", "on_train_epoch_end"), (0, 2, 4, 5, 6), "disk")


def test_a_scheduler_stepped_by_an_early_end_of_epoch_is_put_back(tmp_path):
    first = run(Manual, max_steps=5)
    first.trainer.save_checkpoint(tmp_path / "end.ckpt")
    assert_joins(first, resume_quietly(Manual, tmp_path / "end.ckpt"), run(Manual, "plain"))


def test_the_loss_scale_continues(tmp_path):
    def scaled():
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**15, growth_interval=1)
        return {"plugins": MixedPrecision("16-mixed", "cpu", scaler)}

    check_resumes(tmp_path, Job, pick=(2, 5, 7), extra=scaled, accumulate_grad_batches=2)


def test_scheduled_accumulation_and_the_progress_bar_continue(tmp_path):
    def scheduled():
        return {"callbacks": [GradientAccumulationScheduler({1: 3})], "enable_progress_bar": True}

    check_resumes(tmp_path, Busy, ("on_train_batch_end", "on_validation_end"), (6, 7, 9), extra=scheduled)


def test_a_torchmetrics_sum_covers_the_whole_epoch(tmp_path):
    class Measured(Job):
        def __init__(self):
            super().__init__()
            self.mean = torchmetrics.MeanMetric()

        def training_step(self, batch):
            loss = self.loss(batch)
            self.mean.update(loss.detach())
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            return loss

        def on_train_epoch_end(self):
            self.nudge("mean", self.trainer.callback_metrics["mean"].item())

    check_resumes(tmp_path, Measured, pick=(2, 5))


def test_a_pending_hook_that_lacks_its_start_does_not_block_the_resume(tmp_path):
    class Timed(Job):
        def on_train_batch_start(self, batch, batch_idx):
            self.began = batch_idx

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert self.began == batch_idx

    saver = Saver(tmp_path, "on_train_batch_end")
    unbroken = run(Timed, callbacks=[saver])
    with pytest.warns(UserWarning, match="Timed.on_train_batch_end was still due.*began"):
        assert_continues(run(Timed, resume=saver.saved[2][0]), unbroken, saver.saved[2][1])
