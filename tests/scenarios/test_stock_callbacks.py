"""Lightning's own callbacks do what they do in a plain run."""

import csv
import itertools
import logging
import tempfile
from pathlib import Path

import pytest
import torch
from harness import PATHS, EvaluatedTask, Task, assert_same, batches, make_trainer, on_disk, train
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.model_summary import summarize
from parity import each_path, matches_plain, plain_run, sgd
from torch import nn
from torch.optim import swa_utils
from zoo import MLP, WIDTH, Convolutions, Matrices, error, features


def fit(path, build, *attached, epochs=3, ckpt_path=None, **options):
    trainer = make_trainer(path, callbacks=list(attached), max_epochs=epochs, **options)
    torch.manual_seed(0)
    with trainer.init_module():
        module = build()
    trainer.fit(module, batches(2), batches(1), ckpt_path=ckpt_path)
    module.losses.append(trainer.callback_metrics["loss"].item())
    return module


def keep_the_best(path):
    with tempfile.TemporaryDirectory() as folder:
        best = callbacks.ModelCheckpoint(folder, monitor="loss", mode="max", save_top_k=2, save_last=True)
        module = fit(path, EvaluatedTask, best, enable_checkpointing=True)
        names = sorted(each.name for each in Path(folder).iterdir())
        assert names == ["epoch=0-step=2.ckpt", "epoch=1-step=4.ckpt", "last.ckpt"]
        module.losses += module.trainer.test(dataloaders=batches(1), ckpt_path="best", verbose=False)
    return module


@each_path
def test_model_checkpoint_keeps_and_reloads_the_best(path):
    matches_plain(keep_the_best, path)


def stop_early(path):
    return fit(path, EvaluatedTask, callbacks.EarlyStopping("loss", min_delta=1, patience=2), epochs=9)


@each_path
def test_early_stopping(path):
    assert matches_plain(stop_early, path).trainer.current_epoch == 3


AVERAGES = {
    "equal": lambda: callbacks.WeightAveraging(use_buffers=False),
    "foreach": lambda: callbacks.WeightAveraging("cpu", multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5)),
    "ema": lambda: callbacks.EMAWeightAveraging(decay=0.5),
    "stochastic": lambda: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=1),
}


def average(path, kind):
    return fit(path, lambda: EvaluatedTask(Convolutions, sgd), AVERAGES[kind](), epochs=2 + (kind == "stochastic"))


@pytest.mark.parametrize(("kind", "path"), [*itertools.product(AVERAGES, ["disk", "copy"]), ("ema", "host")])
def test_weight_averaging(kind, path):
    matches_plain(average, path, kind)


class Late(Task):
    def __init__(self):
        super().__init__(lambda: None)

    def configure_model(self):
        self.model = self.model or MLP()


@pytest.mark.filterwarnings("ignore:You're using the WeightAveraging callback")
@pytest.mark.parametrize(
    ("kind", "build", "born"),
    [("ema", Task, True), ("ema", Task, False), ("ema", Late, False), ("stochastic", Task, False)],
    ids=["init_module", "built-beforehand", "configure_model", "stochastic"],
)
def test_the_averaged_model_is_born_in_memoryx(kind, build, born, tmp_path):
    def run(path, callback):
        return train(path, build, born=born, data=batches(2), max_epochs=2, callbacks=callback)

    callback = AVERAGES[kind]()
    assert_same(run(PATHS["disk"] | {"memoryx_dir": tmp_path}, callback), run("plain", AVERAGES[kind]()))
    assert on_disk(callback._average_model.parameters(), tmp_path)
    assert "setup" not in vars(callback)


def test_the_averaged_model_counts_when_the_tier_is_chosen(tmp_path, caplog):
    path = {"memoryx_dir": tmp_path, "device_budget": "1100KiB"}  # The model's state alone takes 1014 KiB.
    assert not on_disk(train(path, data=batches(1)).parameters(), tmp_path)
    with caplog.at_level(logging.INFO, logger="lightning"):
        assert on_disk(train(path, data=batches(1), callbacks=AVERAGES["ema"]()).parameters(), tmp_path)
    assert "copies of weights 253.5 KiB" in caplog.text


def test_a_callback_is_left_as_it_was_when_a_run_fails_before_its_setup():
    class Unprepared(Task):
        def prepare_data(self):
            raise FileNotFoundError

    callback = AVERAGES["ema"]()
    with pytest.raises(FileNotFoundError):
        train("disk", Unprepared, callbacks=callback)
    assert "setup" not in vars(callback)


def resume_an_average(path):
    def build():
        return EvaluatedTask(Matrices)  # No dropout, since a plain run does not restore the random state.

    with tempfile.TemporaryDirectory() as folder:
        saver = callbacks.ModelCheckpoint(folder)
        fit(path, build, AVERAGES["ema"](), saver, epochs=1, enable_checkpointing=True)
        return fit(path, build, AVERAGES["ema"](), ckpt_path=saver.best_model_path)


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_weight_averaging_resumes():
    matches_plain(resume_an_average, "disk")


class Transfer(EvaluatedTask):
    def __init__(self):
        super().__init__(lambda: nn.Linear(99, WIDTH))
        self.backbone = nn.Sequential(nn.Linear(WIDTH, 99), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(99, 99))

    def forward(self, tokens):
        return error(self.model(self.backbone(features(tokens))), tokens)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.parameters())


class OneLayerAnEpoch(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch:
            self.unfreeze_and_add_param_group(module.backbone[{1: 3, 2: 0}[epoch]], optimizer)


def finetune(path, kind):
    thaw = OneLayerAnEpoch() if kind == "base" else callbacks.BackboneFinetuning(1, train_bn=False)
    return fit(path, Transfer, thaw)


@each_path
@pytest.mark.parametrize(("kind", "groups"), [("base", 3), ("backbone", 2)])
def test_finetuning_unfreezes_and_adds_groups(kind, groups, path):
    assert len(matches_plain(finetune, path, kind).trainer.optimizers[0].param_groups) == groups


def schedule_accumulation(path):
    return train(path, callbacks=callbacks.GradientAccumulationScheduler({0: 4, 1: 2}), max_epochs=2)


@each_path
def test_gradient_accumulation_scheduler(path):
    assert matches_plain(schedule_accumulation, path).trainer.global_step == 5


def monitor_the_rate(path):
    def scheduled(task):
        optimizer = sgd(task)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}]

    with tempfile.TemporaryDirectory() as folder:
        logger, monitor = CSVLogger(folder), callbacks.LearningRateMonitor(log_momentum=True)
        module = train(path, lambda: Task(MLP, scheduled), logger=logger, callbacks=monitor, log_every_n_steps=1)
        with Path(logger.log_dir, "metrics.csv").open() as file:
            module.losses += [float(row[key]) for row in csv.DictReader(file) for key in ("lr-SGD", "lr-SGD-momentum")]
    return module


@each_path
def test_learning_rate_monitor(path):
    assert matches_plain(monitor_the_rate, path).losses[-2:] == [0.05 / 32, 0.9]


PRUNING = {
    "global": {"pruning_fn": "l1_unstructured"},
    "local": {"pruning_fn": "l1_unstructured", "use_global_unstructured": False, "make_pruning_permanent": False},
    "structured": {
        "pruning_fn": "ln_structured",
        "use_global_unstructured": False,
        "use_lottery_ticket_hypothesis": False,
        "pruning_dim": 0,
        "pruning_norm": 1,
    },
}


def pruning(kind):
    return callbacks.ModelPruning(amount=0.3, parameter_names=["weight"], **PRUNING[kind])


def prune(path, kind):
    return fit(path, lambda: EvaluatedTask(Matrices, sgd), pruning(kind))


@each_path
@pytest.mark.parametrize("kind", PRUNING)
def test_several_rounds_of_pruning(kind, path):
    pruned = matches_plain(prune, path, kind).model
    assert 0.6 < sum((layer.weight == 0).float().mean() for layer in (pruned.up, pruned.down)) / 2 < 0.7


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [*PRUNING, "ema"])
def test_pruning_and_averaging_on_a_gpu(kind):
    def run(path):
        callback = AVERAGES[kind]() if kind == "ema" else pruning(kind)
        return fit(path, lambda: EvaluatedTask(Matrices, sgd), callback, accelerator="cuda"), callback

    (streamed, callback), (plain, _) = run("host"), run("plain")
    assert_same(streamed, plain, exact=False)
    assert kind != "ema" or all(weight.is_cpu for weight in callback._average_model.parameters())


def summary(path):
    class Summarized(Task):
        def on_train_start(self):
            table = summarize(self, max_depth=-1)
            self.table = table.in_sizes, table.out_sizes, table.param_nums, table.total_flops

    def build():
        module = Summarized()
        module.example_input_array = next(iter(batches()))
        return module

    return train(path, build, data=batches(2), callbacks=callbacks.ModelSummary(max_depth=2))


@each_path
def test_model_summary_with_an_example_input(path):
    table = matches_plain(summary, path).table
    assert table == plain_run(summary).table
    assert table[-1] > 0


@each_path
def test_prediction_writer(path, tmp_path):
    class Writer(callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, batch, index, loader_index):
            torch.save((prediction, indices), tmp_path / f"{index}.pt")

    def written(each):
        torch.manual_seed(0)
        make_trainer(each, callbacks=Writer()).predict(EvaluatedTask(), batches(2), return_predictions=False)
        return [torch.load(tmp_path / f"{index}.pt") for index in range(2)]

    torch.testing.assert_close(written(path), written("plain"), rtol=0, atol=0)
