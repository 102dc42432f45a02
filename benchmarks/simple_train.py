"""Measures what a moving average costs workload W, and how int8 and tensor parallelism change a run's losses."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

HERE = Path(__file__).resolve().parent


def output_of(*command: str, folder: str | None = None) -> str:
    result = subprocess.run([sys.executable, *command], cwd=folder, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def recipe(*options: str) -> dict[str, list]:
    """The scalars that the bundled recipe logs."""
    with tempfile.TemporaryDirectory() as folder:
        path, quiet = str(HERE.parent / "recipes" / "simple_train.yaml"), "--trainer.enable_progress_bar=false"
        output_of("-m", "lightning_wse", "fit", path, quiet, *options, folder=folder)
        events = EventAccumulator(f"{folder}/runs/simple_train/events", size_guidance={"scalars": 0}).Reload()
        return {tag: events.Scalars(tag) for tag in ("train_loss", "val_loss")}


def average(rounds: int) -> None:
    for _ in range(rounds):
        command = str(HERE / "workload_w.py"), "disk", "--steps=4", "--finish"
        without, own = (json.loads(output_of(*command, *extra).splitlines()[-1]) for extra in ([], ["--ema"]))
        for key, unit in {"peak_rss": 1e9, "seconds": 1}.items():
            print(f"{key}: {own[key] / unit:.3f} with it, {without[key] / unit:.3f} without", end="; ")
        print(f"same losses: {own['losses'] == without['losses']}", flush=True)


def int8(rounds: int) -> None:
    for seed in range(rounds):
        for name in ("false", "true"):
            found = recipe(f"--seed_everything={seed}", "--train.max_eval_batches=null", f"--train.int8={name}")
            last = found["train_loss"][-20:]
            seconds = (last[-1].wall_time - last[0].wall_time) / (len(last) - 1)
            training, validation = statistics.mean(each.value for each in last), found["val_loss"][-1].value
            print(f"seed {seed}, int8 {name}: last 20 {training:.4f}, validation {validation:.4f}, {seconds:.3f} s")


def tensor_parallel(_: int) -> None:
    one = recipe()
    # Micro-batches change only the order of sums too, so they show how far training carries a rounding.
    for options in (["--trainer.devices=2", "--train.tensor_parallel_size=2"], ["--train.per_device_parallelism=2"]):
        pairs = zip(one["train_loss"], recipe(*options)["train_loss"], strict=True)
        gaps = [abs(a.value - b.value) / a.value for a, b in pairs]
        print(f"{options[-1]}: losses differ by {max(gaps[:20]):.1g} in 20 steps, and {max(gaps):.1g} in {len(gaps)}")


if __name__ == "__main__":
    cases = {each.__name__: each for each in (average, int8, tensor_parallel)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for case in options.cases:
        cases[case](options.rounds)
