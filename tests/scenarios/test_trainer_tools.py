"""The Trainer's flags, profilers and Tuner do what they do in a plain run."""

import tempfile

import pytest
import torch
from harness import EvaluatedTask, Task, assert_same, batches, make_trainer, train
from lightning.pytorch import profilers
from lightning.pytorch.tuner import Tuner
from parity import each_moving_path, matches_plain
from torch.utils.data import DataLoader
from zoo import Matrices

FLAGS = {
    "detect_anomaly": {"detect_anomaly": True},
    "fast_dev_run": {"fast_dev_run": 2},
    "overfit_batches": {"overfit_batches": 2, "max_epochs": 2},
    "barebones": {"barebones": True},
    "no_inference_mode": {"inference_mode": False, "val_check_interval": 2},
}


def with_flag(path, flag):
    trainer = make_trainer(path, **FLAGS[flag])
    torch.manual_seed(0)
    module = EvaluatedTask(Matrices)
    trainer.fit(module, batches(4), batches(2))
    module.losses += trainer.test(module, batches(2), verbose=False)
    return module


@each_moving_path
@pytest.mark.parametrize("flag", FLAGS)
def test_debugging_flags(flag, path):
    matches_plain(with_flag, path, flag)


@pytest.mark.filterwarnings("ignore:Error detected in")
@each_moving_path
def test_detect_anomaly_names_the_operation(path):
    class Broken(Task):
        def training_step(self, tokens):
            return (self(tokens) * 0).sqrt() * 0

    with pytest.raises(RuntimeError, match=r"SqrtBackward0.*nan"):
        train(path, Broken, detect_anomaly=True)


PROFILERS = {
    "simple": (profilers.SimpleProfiler, "training_step"),
    "advanced": (profilers.AdvancedProfiler, "training_step"),
    "pytorch": (profilers.PyTorchProfiler, "aten::mm"),
}


def unprofiled(path):
    return train(path, lambda: Task(Matrices))


@each_moving_path
@pytest.mark.parametrize("name", PROFILERS)
def test_profilers_report_and_change_nothing(name, path, tmp_path):
    kind, expected = PROFILERS[name]
    options = {"row_limit": -1} if name == "pytorch" else {}
    profiled = train(path, lambda: Task(Matrices), profiler=kind(tmp_path, "report", **options))
    assert expected in (tmp_path / "fit-report.txt").read_text()
    torch.testing.assert_close(profiled.state_dict(), unprofiled("plain").state_dict(), rtol=0, atol=0)


class Tunable(Task):
    def __init__(self):
        super().__init__(Matrices)
        self.lr, self.batch_size = 0.5, 4

    def train_dataloader(self):
        return DataLoader(batches().dataset, batch_size=self.batch_size)

    def training_step(self, tokens):
        if len(tokens) > 8:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return super().training_step(tokens)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


def tune(path, tool):
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(path, default_root_dir=folder, max_epochs=3)
        torch.manual_seed(0)
        module = Tunable()
        if tool == "lr_find":
            Tuner(trainer).lr_find(module, min_lr=1e-5, max_lr=0.1, num_training=16)
        else:
            Tuner(trainer).scale_batch_size(module, steps_per_trial=1)
        trainer.fit(module)
    module.losses += [module.lr, module.batch_size]
    return module


@each_moving_path
def test_the_tuner_finds_the_same_rate(path):
    assert matches_plain(tune, path, "lr_find").lr < 0.1


@each_moving_path
def test_the_tuner_finds_the_same_batch_size(path):
    assert matches_plain(tune, path, "scale_batch_size").batch_size == 8


@pytest.mark.slow
def test_spawned_workers_change_nothing():
    data = batches(2, num_workers=1, multiprocessing_context="spawn")
    assert_same(train("disk", data=data), train("plain", data=batches(2)))
