"""Workload W on one rank and on several, beside DDP. Each run is a fresh job, and the global batch stays the same."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader
from workload_w import LENGTH, VOCABULARY, Clock, Llama

from lightning_wse import WSEStrategy


class Memory(L.Callback):
    """Sampled just before each update, when the gradients are whole and the activations are gone."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.peaks = {"memoryx": 0, "scratch": 0, "pss": 0}

    def on_before_optimizer_step(self, trainer: L.Trainer, module: L.LightningModule, *_: object) -> None:
        links = [link for link in Path("/proc/self/fd").iterdir() if os.path.realpath(link).startswith(self.folder)]
        # Another rank's files are open for reading only.
        files = {link.stat().st_ino: link.stat().st_blocks * 512 for link in links if link.lstat().st_mode & 0o200}
        own = {
            "memoryx": trainer.accelerator.get_device_stats(module.device).get("memoryx_bytes", 0),
            "scratch": sum(files.values()),
            "pss": int(Path("/proc/self/smaps_rollup").read_text().partition("Pss:")[2].split()[0]) * 1024,
        }
        for name, nbytes in own.items():
            total = trainer.strategy.reduce(torch.tensor(nbytes, device=module.device), reduce_op="sum")
            self.peaks[name] = max(self.peaks[name], int(total))


def train(options: argparse.Namespace) -> None:
    kind, devices = options.one.split(":")
    clock, memory = Clock(), Memory(options.folder)
    trainer = L.Trainer(
        strategy="ddp" if kind == "ddp" else WSEStrategy(memoryx=kind, memoryx_dir=options.folder),
        accelerator=options.accelerator,
        devices=int(devices),
        max_steps=options.steps,
        gradient_clip_val=1.0,
        callbacks=[clock, memory],
        barebones=True,
    )
    torch.manual_seed(0)
    tokens = torch.randint(VOCABULARY, (options.batch * options.steps, LENGTH))
    with trainer.init_module():
        module = Llama(options.layers, options.hidden)
    trainer.fit(module, DataLoader(tokens, batch_size=options.batch // int(devices)))
    if trainer.is_global_zero:
        print(json.dumps({"seconds": statistics.median(clock.seconds[1:]), "loss": clock.losses[-1], **memory.peaks}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", default=["host:1", "host:2", "ddp:2", "disk:2", "disk:1"])
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--accelerator", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--one", help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        train(options)
        return
    print(
        "| Run and ranks | Seconds a step | MemoryX, GB | Scratch files, GB | Memory (PSS), GB | Rank 0's last loss |"
    )
    print("| --- | --- | --- | --- | --- | --- |")
    for run in options.runs:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, *sys.argv, "--one", run, "--folder", folder]
            process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"The {run} run failed:\n{process.stderr}")
        result = json.loads(process.stdout.splitlines()[-1])
        sizes = " | ".join(f"{result[name] / 1e9:.2f}" for name in ("memoryx", "scratch", "pss"))
        print(f"| {run} | {result['seconds']:.1f} | {sizes} | {result['loss']!r} |", flush=True)


if __name__ == "__main__":
    main()
