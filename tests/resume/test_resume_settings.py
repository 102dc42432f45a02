"""What hooks switch during a run, and what a user changes between two runs."""

import enum
import functools

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BackboneFinetuning, StochasticWeightAveraging
from resumable import Busy, Job, Saver, check_resumes, resume_quietly, run, shuffled


def saved(folder, build=Job, index=2, hook="on_train_batch_end", **options):
    saver = Saver(folder, hook)
    run(build, callbacks=[saver], **{"max_epochs": 1, **options})
    return saver.saved[index][0]


class Freezing(Busy):
    def on_train_epoch_start(self):
        if self.current_epoch == 0:
            self.net[0].requires_grad_(False)
            self.net[1].eval()


def test_what_a_hook_froze_stays_frozen(tmp_path):
    check_resumes(tmp_path, Freezing, ("on_train_batch_end", "on_validation_batch_end", "on_validation_end"), (2, 6, 8))


def test_only_the_runs_own_lasting_changes_are_restored(tmp_path):
    class Sampling(Freezing):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.eval()
            with self.toggled_optimizer(torch.optim.SGD([self.net[2].bias])):
                self.trainer.save_checkpoint(tmp_path / "a.ckpt")

    def refrozen():
        module = Freezing()
        module.net[2].bias.requires_grad_(False)
        return module

    run(Sampling, max_steps=1)
    resumed = resume_quietly(refrozen, tmp_path / "a.ckpt", max_steps=2)
    assert [each.requires_grad for each in resumed.parameters()] == [False, False, True, False]
    assert [each.training for each in resumed.net] == [True, False, True]


class Normalized(Job):
    def __init__(self):
        super().__init__()
        self.net[0] = self.backbone = torch.nn.Sequential(self.net[0], torch.nn.BatchNorm1d(8))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.net[2].parameters(), lr=0.02)


@pytest.mark.parametrize(
    ("callback", "pick"),
    [
        (lambda: BackboneFinetuning(1, train_bn=False), (8,)),
        (lambda: StochasticWeightAveraging(0.01, 1, annealing_epochs=3, device=None), (2, 6, 16)),
    ],
)
def test_lightnings_callbacks_that_act_at_the_start_of_an_epoch_continue(tmp_path, callback, pick):
    hooks = ("on_train_batch_end", "on_train_epoch_end")
    check_resumes(tmp_path, Normalized, hooks, pick, extra=lambda: {"callbacks": [callback()]})


def test_a_reset_of_the_epoch_counter_is_obeyed(tmp_path):
    class Reset(L.Callback):
        def on_load_checkpoint(self, trainer, module, checkpoint):
            for counters in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
                counters.update(dict.fromkeys(counters, 0))

    run(Job).trainer.save_checkpoint(tmp_path / "a.ckpt")
    options = {"resume": tmp_path / "a.ckpt", "callbacks": [Reset()]}
    with pytest.warns(UserWarning, match="not exact: .*loop counters"):
        assert run(Job, **options).events == run(Job, "plain", **options).events != []


class Name(str, enum.Enum):
    LOSS = "loss"


class Logging(Job):
    def __init__(self, name="old", thresholds=5):
        super().__init__()
        self.name, self.area = name, torchmetrics.classification.BinaryAUROC(thresholds=thresholds)

    def training_step(self, batch):
        self.area(batch[:, 0].sigmoid(), torch.tensor([0, 1]))
        self.log("area", self.area, on_epoch=True)
        self.log("mixed", self.area if self.name == "new" else 1.0, on_epoch=True)
        self.log(self.name, 1.0, on_epoch=True)
        return self.loss(batch)


def test_enums_and_numpy_numbers_are_saved_as_plain_data(tmp_path):
    build = functools.partial(Logging, Name.LOSS)
    check_resumes(tmp_path, build, pick=(2,), max_epochs=1, accumulate_grad_batches=np.int64(2))


def test_metrics_and_logged_names_may_change(tmp_path):
    build = functools.partial(Logging, "new", 10)
    with pytest.warns(UserWarning, match="not exact: the metric 'area' has changed"):
        resumed = run(build, resume=saved(tmp_path, Logging))
    assert resumed.trainer.callback_metrics.keys() == run(build, "plain").trainer.callback_metrics.keys()


def test_another_batch_size_after_a_whole_epoch_is_no_cause_for_a_warning(tmp_path):
    checkpoint = saved(tmp_path, index=0, hook="on_train_epoch_end")
    assert len(resume_quietly(lambda: Job(lambda: shuffled(batch_size=4)), checkpoint).events) == 3


def test_another_accumulation_is_reported_only_inside_a_sum(tmp_path):
    with pytest.warns(UserWarning, match="not exact: accumulate_grad_batches went from 2 to 1"):
        run(Job, resume=saved(tmp_path, accumulate_grad_batches=2), max_epochs=1)
    resume_quietly(Job, tmp_path / "3.ckpt", max_epochs=1)
