"""How far saving and resuming raise the peak RSS of workload W. Each run is a fresh process."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader
from workload_w import LENGTH, RUNS, VOCABULARY, Llama, make_trainer

STEPS, BATCH = 2, 4


class Tested(Llama):
    def test_step(self, tokens: torch.Tensor) -> None:
        self.training_step(tokens)


class Peaks(L.Callback):
    """The kernel's high-water mark for each phase of a run."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.bytes: dict[str, int] = {}

    def end(self, phase: str) -> None:
        self.bytes[phase] = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        Path("/proc/self/clear_refs").write_text("5")

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.end("start")

    def on_train_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.end("steps")
        if self.path is not None:
            trainer.save_checkpoint(self.path)
            self.end("save in fit")


def run_job(run: str, job: str, path: Path, layers: int) -> dict[str, int]:
    peaks = Peaks(None if job == "train" else path)
    trainer = make_trainer(run, 2 * STEPS if job == "resume" else STEPS, callbacks=[peaks])
    torch.manual_seed(0)
    data = DataLoader(torch.randint(VOCABULARY, (BATCH * STEPS, LENGTH)), batch_size=BATCH)
    with trainer.init_module():
        module = Tested(layers, 1024)
    trainer.fit(module, data, ckpt_path=path if job == "resume" else None)
    if job == "save":
        trainer.save_checkpoint(path)
        peaks.end("save after fit")
    if job == "resume":
        trainer.test(module, data, ckpt_path=path, verbose=False)
        peaks.end("load and test")
    return peaks.bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", default=["disk", "host"], choices=RUNS)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--format", default="ckpt", choices=["ckpt", "mdl"])
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        print(json.dumps(run_job(options.runs[0], options.job[0], Path(options.job[1]), options.layers)))
        return

    print("| Run | Job | Peak RSS, GB | Against training alone | By phase, GB |")
    print("| --- | --- | --- | --- | --- |")
    for run in options.runs:
        with tempfile.TemporaryDirectory() as folder:
            alone = None
            for job in ("train", "save", "resume"):
                path = f"{folder}/w.{options.format}"
                arguments = ["--runs", run, "--layers", str(options.layers), "--job", job, path]
                process = subprocess.run([sys.executable, __file__, *arguments], capture_output=True, text=True)
                if process.returncode:
                    sys.exit(f"The {run} run failed to {job}:\n{process.stderr}")
                peaks = json.loads(process.stdout.splitlines()[-1])
                peak = max(peaks.values())
                alone = alone or peak
                phases = ", ".join(f"{phase} {size / 1e9:.2f}" for phase, size in peaks.items())
                print(f"| {run} | {job} | {peak / 1e9:.2f} | {peak / alone - 1:+.0%} | {phases} |", flush=True)


if __name__ == "__main__":
    main()
