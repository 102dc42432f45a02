"""How long a change of phase takes on workload W, against one step. Each tier runs in a fresh process."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader
from workload_w import LENGTH, VOCABULARY, Llama

from lightning_wse import WSEStrategy
from lightning_wse.cli import main as lightning_wse

SECONDS: dict[str, list[float]] = defaultdict(list)
COLUMNS = ("step", "change", "checkpoint", "first step after")


class Tokens(L.LightningDataModule):
    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.tokens = torch.randint(VOCABULARY, (256, LENGTH), generator=torch.Generator().manual_seed(seed))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.tokens, batch_size=4)


class TimedSaves(WSEStrategy):
    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        start = time.perf_counter()
        super().save_checkpoint(*args, **kwargs)
        SECONDS["checkpoint"].append(time.perf_counter() - start)


class Clock(L.Callback):
    """A change is all that lies between one phase's last step and the next one's first, less the checkpoint."""

    last: float | None = None

    def on_train_batch_start(self, trainer: L.Trainer, *_: object) -> None:
        if trainer.global_step == 0:
            now = time.perf_counter()
            if Clock.last is not None:
                SECONDS["change"].append(now - Clock.last - SECONDS["checkpoint"][-1])
            Clock.last = now

    def on_train_batch_end(self, trainer: L.Trainer, *_: object) -> None:
        now = time.perf_counter()
        kind = "step" if trainer.global_step > 1 else "first step after" if SECONDS["change"] else "warm-up"
        SECONDS[kind].append(now - Clock.last)
        Clock.last = now


def run_tier(tier: str, options: argparse.Namespace, folder: str) -> dict[str, Any]:
    recipe = {
        "seed_everything": 0,
        "model": {
            "class_path": f"{Llama.__module__}.Llama",
            "init_args": {"layers": options.layers, "hidden": options.hidden},
        },
        "data": {"class_path": "__main__.Tokens"},
        "optimizer": {"class_path": "torch.optim.AdamW"},
        "trainer": {
            "strategy": {"class_path": "__main__.TimedSaves", "init_args": {"memoryx": tier}},
            "accelerator": "cpu",
            "devices": 1,
            "max_steps": options.steps,
            "gradient_clip_val": 1.0,
            "callbacks": [{"class_path": "__main__.Clock"}],
            "default_root_dir": folder,
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        },
        # Other data and another rate each time. The weights and AdamW's state are carried.
        "phases": [{"data.seed": index, "optimizer.lr": 1e-4 / (index + 1)} for index in range(options.phases)],
    }
    path = Path(folder, "recipe.yaml")
    path.write_text(json.dumps(recipe))
    if status := lightning_wse(["fit", str(path)]):
        raise SystemExit(status)
    return {**SECONDS, "peak_rss": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tier", choices=("host", "disk"), help="run only this one, and print every time as JSON")
    parser.add_argument("--phases", type=int, default=3, choices=range(2, 10))
    parser.add_argument("--steps", type=int, default=3, choices=range(2, 10), help="in each phase")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--hidden", type=int, default=1024)
    options = parser.parse_args()
    if options.tier:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(run_tier(options.tier, options, folder)))
        return
    print(f"| MemoryX | {' | '.join(column.capitalize() for column in COLUMNS)} | Peak RSS |\n{'| --- ' * 6}|")
    for tier in ("host", "disk"):
        command = [sys.executable, __file__, *sys.argv[1:], f"--tier={tier}"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        result = json.loads(done.stdout.splitlines()[-1])
        medians = " | ".join(f"{statistics.median(result[column]):.1f} s" for column in COLUMNS)
        print(f"| {tier} | {medians} | {result['peak_rss'] / 1e9:.2f} GB |", flush=True)


if __name__ == "__main__":
    main()
