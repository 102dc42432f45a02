"""A small module, and callbacks and loggers that record what reaches them."""

import lightning as L
import torch
from harness import make_trainer
from torch.utils.data import DataLoader

from lightning_wse import summarize_scalar, summarize_tensor
from lightning_wse.callbacks import Callback, ValidationCallback
from lightning_wse.loggers import Logger

HOOKS = [name for name in vars(Callback) if not name.startswith("_") and name != "finalize"]


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
        self.losses, self.val_losses = [], []

    def forward(self, batch):
        summarize_scalar("mean", batch.mean())
        summarize_tensor("row", batch[0])
        return (self.net(batch) - batch.sum(1, keepdim=True)).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self(batch)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss = self(batch)
        self.val_losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def rows(batches=4, **options):
    return DataLoader(torch.rand(2 * batches, 3, generator=torch.Generator().manual_seed(1)), batch_size=2, **options)


def fit(folder, *callbacks, path="plain", module=None, train=None, val=None, ckpt_path=None, **options):
    options = {"log_every_n_steps": 1, "num_sanity_val_steps": 0, "default_root_dir": folder, **options}
    if val is None:
        options["limit_val_batches"] = 0
    module = module or Regression()
    make_trainer(path, callbacks=list(callbacks), **options).fit(module, train or rows(), val, ckpt_path=ckpt_path)
    return module


class Trace(ValidationCallback):
    def __init__(self):
        self.calls, self.steps = [], {}

    def note(self, hook, trainer):
        self.calls.append(hook)
        self.steps.setdefault(hook, []).append(trainer.global_step)

    def run_validation(self, trainer, loop_idx, is_last):
        self.calls.append(f"run_validation({loop_idx}, {is_last})")

    def finalize(self):
        self.calls.append("finalize")


for name in HOOKS:
    setattr(Trace, name, lambda self, trainer, *args, hook=name: self.note(hook, trainer))


class Memory(Logger):
    def __init__(self):
        self.values = {}

    def log_metrics(self, metrics, step):
        for tag, value in metrics.items():
            self.values.setdefault(tag, {})[step] = value
