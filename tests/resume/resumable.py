"""A small job in which everything is random, and everything that happens is written down."""

import itertools
import random
import warnings

import lightning as L
import numpy as np
import torch
from harness import make_trainer
from torch.utils.data import DataLoader, Dataset, IterableDataset

SAMPLES = 12


def noise():
    return torch.rand(()).item() + np.random.rand() + random.random()


class Rows(Dataset):
    """A row starts with its own index."""

    def __init__(self, count=SAMPLES, augment=False):
        self.count, self.augment = count, augment
        self.loaded = []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.tensor([index, index % 3, index % 5, noise() if self.augment else 1.0])


class Stream(IterableDataset):
    """No length, and a shuffle buffer that draws from the generator that dropout uses."""

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        rows, buffer = Rows(augment=True), []
        for index in range(SAMPLES)[slice(worker.id, None, worker.num_workers) if worker else slice(None)]:
            buffer.append(rows[index])
            if len(buffer) > 3:
                yield buffer.pop(torch.randint(len(buffer), ()).item())
        yield from buffer


def shuffled(count=SAMPLES, augment=False, **options):
    return DataLoader(Rows(count, augment), **{"batch_size": 2, "shuffle": True, **options})


class Job(L.LightningModule):
    """Its hooks draw random numbers and edit weights, so that one skipped or repeated shows in the result."""

    def __init__(self, data=shuffled, validation=None):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
        self.data, self.validation = data, validation
        self.events = []

    def train_dataloader(self):
        return self.data()

    def loss(self, batch):
        rows = torch.cat([each for each in batch if each is not None]) if isinstance(batch, list) else batch
        loss = (self.net(rows / SAMPLES).float() - noise()).square().mean()
        self.events.append((self.current_epoch, self.global_step, rows.tolist(), loss.item()))
        return loss

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train", loss, on_epoch=True, batch_size=2)
        return loss

    def nudge(self, name, *details):
        self.events.append((name, self.current_epoch, self.global_step, *details))
        with torch.no_grad():
            self.net[2].bias += noise() / 100

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        schedulers = torch.optim.lr_scheduler
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.97), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "epoch"},
        ]


class Busy(Job):
    """Adds validation, plateau schedulers, and every hook that can be pending."""

    def val_dataloader(self):
        return self.validation() if self.validation else DataLoader(Rows(4, augment=True), batch_size=2)

    def validation_step(self, batch):
        self.log("validation", self.net(batch).mean() + noise(), batch_size=2)

    def on_train_epoch_start(self):
        self.nudge("epoch start")

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.nudge("batch end", batch_idx, outputs["loss"].item(), str(batch))

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.nudge("validation end", self.trainer.callback_metrics["validation"].item())

    def on_train_epoch_end(self):
        self.nudge("epoch end", self.trainer.callback_metrics["train"].item())

    def lr_scheduler_step(self, scheduler, metric):
        if metric is not None:
            self.events.append(("plateau", metric.item()))
        super().lr_scheduler_step(scheduler, metric)

    def configure_optimizers(self):
        [optimizer], schedulers = super().configure_optimizers()
        for monitor, interval in (("validation", "epoch"), ("train", "epoch"), ("train", "step")):
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.95, patience=0)
            schedulers.append({"scheduler": plateau, "monitor": monitor, "interval": interval})
        return [optimizer], schedulers


class Saver(L.Callback):
    """Saves in each call of the given hooks, and notes how many events came before."""

    def __init__(self, folder, *hooks, suffix=".ckpt"):
        self.folder, self.suffix, self.saved = folder, suffix, []
        for hook in hooks:
            setattr(self, hook, self.save)

    def save(self, trainer, module, *_):
        if not trainer.sanity_checking:
            path = self.folder / f"{len(self.saved)}{self.suffix}"
            trainer.save_checkpoint(path, weights_only=False)
            self.saved.append((path, len(module.events)))


def run(build, path="host", *, resume=None, seed=None, **options):
    """A resumed run starts from another seed, so that it owes nothing to luck."""
    seed = (0 if resume is None else 1) if seed is None else seed
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    module = build()
    make_trainer(path, **{"max_epochs": 2, **options}).fit(module, ckpt_path=resume, weights_only=True)
    return module


def resume_quietly(build, checkpoint, *args, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(not exact|not resumable|still due)")
        return run(build, *args, resume=checkpoint, **options)


def assert_continues(resumed, unbroken, start):
    for index, (found, expected) in enumerate(itertools.zip_longest(resumed.events, unbroken.events[start:])):
        assert found == expected, f"event {index} after {start} is {found}, not {expected}"
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert resumed.trainer.optimizers[0].param_groups[0]["lr"] == unbroken.trainer.optimizers[0].param_groups[0]["lr"]
    assert resumed.trainer.global_step == unbroken.trainer.global_step


def check_resumes(folder, build, hooks=("on_train_batch_end",), pick=None, path="host", extra=dict, **options):
    """Saving leaves a run as plain Lightning has it, and each checkpoint continues that run."""
    plain = run(build, "plain", **options, **extra())
    saver, more = Saver(folder, *hooks), extra()
    assert_continues(
        run(build, path, **options, **{**more, "callbacks": [saver, *more.get("callbacks", [])]}), plain, 0
    )
    assert saver.saved
    for checkpoint, start in saver.saved if pick is None else [saver.saved[index] for index in pick]:
        assert_continues(resume_quietly(build, checkpoint, path, **options, **extra()), plain, start)
