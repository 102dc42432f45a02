"""A tiny model, its data, and ways to watch a `lightning_wse.Trainer`."""

import collections
import inspect

import torch
from torch.utils.data import DataLoader, TensorDataset

import lightning_wse
from lightning_wse.callbacks import Callback, TrainingLoop, ValidationCallback
from lightning_wse.loggers import Logger


class Net(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        nn = torch.nn
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 1))

    def forward(self, batch):
        inputs, targets = batch
        return torch.nn.functional.mse_loss(self.layers(inputs).float(), targets)


def loader(batches=5, seed=0, **options):
    inputs = torch.randn(batches * 4, 4, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=4, **options)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.02)


class Recorded(Logger):
    """`values[tag][step]`."""

    def __init__(self):
        self.values = collections.defaultdict(dict)

    def log_metrics(self, metrics, step):
        for tag, value in metrics.items():
            self.values[tag][step] = value.item() if getattr(value, "shape", None) == () else value


class Trace(ValidationCallback):
    """Notes every hook, with its arguments by name."""

    def __init__(self):
        self.calls = []

    @property
    def names(self):
        return [name for name, _ in self.calls]

    def run_validation(self, trainer, loop_idx, is_last):
        self.calls.append(("run_validation", {"loop_idx": loop_idx, "is_last": is_last}))


def _noting(name):
    names = list(inspect.signature(getattr(Callback, name)).parameters)[1:]

    def hook(self, *args):
        given = dict(zip(names, args, strict=True))
        self.calls.append((name, {key: value for key, value in given.items() if isinstance(value, int | str)}))

    return hook


for _name in vars(Callback):
    if _name.startswith("on_") or _name.endswith(("setup", "process_checkpoint", "finalize")):
        setattr(Trace, _name, _noting(_name))


def make(folder, device="CPU", steps=4, **options):
    """Its `Recorded` logger is `trainer.loggers[0]`."""
    defaults = {"model": Net, "optimizer": adamw, "loop": TrainingLoop(num_steps=steps), "seed": 1}
    defaults["loggers"] = [Recorded(), {"TensorBoardLogger": None}]
    where = {"device": device} if isinstance(device, str) else {"backend": device}
    return lightning_wse.Trainer(model_dir=folder, **where, **defaults | options)


def logged(trainer, tag="loss"):
    return trainer.loggers[0].values[tag]


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_equal(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)
