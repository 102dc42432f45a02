"""Kills a run again and again, restarts it with ckpt_path="last", and compares its weights with an unbroken run's."""

import argparse
import contextlib
import ctypes
import json
import logging
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torch._dynamo  # An optimizer's first step imports this, which each fork would otherwise do again.
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Dataset

from lightning_wse import WSEStrategy

FORK = multiprocessing.get_context("fork")
BATCH, ACCUMULATE, STEPS_IN_EPOCH, SAVE_EVERY = 8, 2, 10, 3
PATIENCE = 120


class Progress(ctypes.Structure):
    """Shared with the parent, which reads it after the death of its writer."""

    _fields_ = (
        ("step", ctypes.c_int),
        ("saving", ctypes.c_bool),
        ("step_seconds", ctypes.c_double),
        ("save_seconds", ctypes.c_double),
        ("start_seconds", ctypes.c_double),
    )


class Augmented(Dataset):
    def __init__(self, samples: int) -> None:
        self.rows = torch.randn(samples, 32, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.rows[index] * random.uniform(0.9, 1.1) + np.random.normal(0, 0.1) + torch.randn(32) / 10


class Model(L.LightningModule):
    def __init__(self, width: int, progress: Progress) -> None:
        super().__init__()
        sizes = [32, width, width, width]
        blocks = [(torch.nn.Linear(a, width), torch.nn.GELU(), torch.nn.Dropout(0.1)) for a in sizes]
        self.net = torch.nn.Sequential(*(layer for block in blocks for layer in block), torch.nn.Linear(width, 32))
        self.progress = progress

    def training_step(self, rows: torch.Tensor) -> torch.Tensor:
        self.progress.step = self.global_step
        return (self.net(rows) - rows).square().mean()

    def validation_step(self, rows: torch.Tensor) -> None:
        self.log("loss", (self.net(rows) - rows).square().mean(), sync_dist=True)

    def configure_optimizers(self) -> tuple[list, list]:
        optimizer = torch.optim.AdamW(self.parameters())
        schedulers = torch.optim.lr_scheduler
        cosine = schedulers.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.9, patience=0)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}, {"scheduler": plateau, "monitor": "loss"}]


class Watched(WSEStrategy):
    def save_checkpoint(self, *args: object, **kwargs: object) -> None:
        progress, start = self.lightning_module.progress, time.monotonic()
        progress.saving = True
        super().save_checkpoint(*args, **kwargs)
        progress.saving, progress.save_seconds = False, time.monotonic() - start


def train(options: argparse.Namespace, folder: Path, progress: Progress, environment: dict, kind: str) -> None:
    """``kind`` is "plain", "streamed", or "doomed" for a streamed run that waits at its end to be killed."""
    start = time.monotonic()
    os.setsid()
    os.environ.update(environment)
    os.dup2(os.open(folder / "errors.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", ".*not exact")
    torch.set_num_threads(1)
    L.seed_everything(options.seed, verbose=False)
    budget = "4MiB" if options.tier == "disk" else None
    trainer = L.Trainer(
        strategy="auto" if kind == "plain" else Watched(memoryx=options.tier, memoryx_dir=folder, device_budget=budget),
        accelerator="cpu",
        devices=options.devices,
        max_epochs=options.epochs,
        accumulate_grad_batches=ACCUMULATE,
        gradient_clip_val=1.0,
        callbacks=ModelCheckpoint(folder / "checkpoints", every_n_train_steps=SAVE_EVERY, save_last=True),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Model(options.width, progress)
    data = Augmented(BATCH * ACCUMULATE * STEPS_IN_EPOCH * options.devices)
    workers = {"num_workers": options.workers, "persistent_workers": True, "multiprocessing_context": FORK}
    loader = DataLoader(data, BATCH, shuffle=True, **(workers if options.workers else {}))
    progress.start_seconds = time.monotonic() - start
    trainer.fit(model, loader, DataLoader(Augmented(2 * BATCH), BATCH), ckpt_path="last")
    progress.step_seconds = (time.monotonic() - start) / trainer.global_step
    if kind == "doomed":
        progress.step, progress.saving = trainer.global_step, False
        time.sleep(PATIENCE)
    if trainer.is_global_zero:
        torch.save(model.state_dict(), folder / "weights.pt")


class Job:
    """One process for each rank, forked from this one, which has already imported everything."""

    def __init__(self, options: argparse.Namespace, folder: Path, kind: str) -> None:
        folder.mkdir(exist_ok=True)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "NODE_RANK": "0"}
        self.folder = folder
        self.progress = [FORK.RawValue(Progress, -1) for _ in range(options.devices)]
        self.ranks = [
            FORK.Process(target=train, args=(options, folder, progress, {**meeting, "LOCAL_RANK": str(rank)}, kind))
            for rank, progress in enumerate(self.progress)
        ]
        for process in self.ranks:
            process.start()

    def fail(self, what: str) -> None:
        self.close()
        sys.exit(f"{what}:\n{(self.folder / 'errors.log').read_text()[-4000:]}")

    def wait_until(self, reached: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not reached():
            if time.monotonic() > deadline or not all(process.is_alive() for process in self.ranks):
                self.fail("A restarted run failed or stalled")
            time.sleep(0.0002)

    def join(self) -> list[int | None]:
        # Not `Process.join`, which also waits for workers that a killed rank has left behind.
        deadline = time.monotonic() + PATIENCE
        while any(process.is_alive() for process in self.ranks):
            if time.monotonic() > deadline:
                self.fail("A rank did not end")
            time.sleep(0.005)
        self.close()
        return [process.exitcode for process in self.ranks]

    def close(self) -> None:
        for process in self.ranks:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def weights(self) -> dict[str, torch.Tensor]:
        if any(self.join()):
            self.fail("A run failed")
        return torch.load(self.folder / "weights.pt", weights_only=True)


def kill_once(job: Job, chance: random.Random, target: int, timing: Progress) -> bool:
    """Returns whether the victim was inside a save."""
    aim = chance.choices(["save", "step", "start"], [5, 4, 1])[0]
    # Rank 0 writes the file. The others must end by themselves when it, or any of them, dies.
    rank = 0 if aim == "save" else chance.randrange(len(job.ranks))
    progress, fraction = job.progress[rank], chance.random()
    if aim == "start":
        job.wait_until(lambda: progress.start_seconds > 0)
        time.sleep(fraction * 2 * timing.step_seconds)
    else:
        job.wait_until(lambda: progress.step >= target)
        if aim == "save":
            job.wait_until(lambda: progress.saving or progress.step_seconds > 0)
        time.sleep(fraction * (timing.save_seconds if aim == "save" else timing.step_seconds))
    # A rank that has not met the others yet cannot be missed by them, so a start is ended as a scheduler ends it.
    for process in job.ranks if aim == "start" else [job.ranks[rank]]:
        os.kill(process.pid, signal.SIGKILL)
    if job.join()[rank] != -signal.SIGKILL:
        job.fail("A restarted run ended before it was killed")
    return progress.saving


def campaign(options: argparse.Namespace, root: Path) -> dict:
    start, chance, steps = time.monotonic(), random.Random(options.seed), options.epochs * STEPS_IN_EPOCH
    unbroken = Job(options, root / "unbroken", "streamed")
    references = {"unbroken": unbroken.weights()}
    if options.devices == 1:
        references["plain"] = Job(options, root / "plain", "plain").weights()
    targets = sorted(chance.randrange(steps - SAVE_EVERY) for _ in range(options.kills))
    inside = sum(kill_once(Job(options, root / "killed", "doomed"), chance, at, unbroken.progress[0]) for at in targets)
    weights = Job(options, root / "killed", "streamed").weights()
    identical = {
        name: all(np.array_equal(weights[key].numpy(), value.numpy()) for key, value in reference.items())
        for name, reference in references.items()
    }
    seconds = round(time.monotonic() - start, 1)
    return {"kills": len(targets), "inside_saves": inside, "steps": steps, "identical": identical, "seconds": seconds}


def main(arguments: list[str] | None = None) -> dict:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tier", choices=["host", "disk"], default="disk")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--workers", type=int, default=2, help="DataLoader workers on each rank")
    parser.add_argument("--epochs", type=int, default=15, help=f"of {STEPS_IN_EPOCH} optimizer steps")
    parser.add_argument("--width", type=int, default=512, help="of the model's four hidden layers")
    parser.add_argument("--dir", type=Path, help="where to put checkpoints and scratch files")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(dir=options.dir) as root:
        return campaign(options, Path(root))


if __name__ == "__main__":
    result = main()
    print(json.dumps(result))
    sys.exit(0 if all(result["identical"].values()) else "The weights differ.")
