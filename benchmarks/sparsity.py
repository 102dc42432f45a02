"""A decoder of 121M parameters at 1,024 tokens a step, sparse against dense.

Each run is a process of its own. They take their steps in turn, so that a drift in the machine's speed meets all alike.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

import lightning as L
import torch
from torch.utils.data import DataLoader
from workload_w import LENGTH, VOCABULARY, make_trainer

from lightning_wse.callbacks import SparsityCallback
from lightning_wse.models import LanguageModel


class Turns(L.Callback):
    """Waits for a line before each step, and answers with a line of figures."""

    def on_train_batch_start(self, *_: object) -> None:
        input()
        self.start = time.perf_counter()

    def on_before_optimizer_step(self, trainer: L.Trainer, *_: object) -> None:
        self.stats = trainer.accelerator.get_device_stats(trainer.strategy.root_device)

    def on_train_batch_end(self, *_: object) -> None:
        sent = self.stats["streamed_in_bytes"] + self.stats["streamed_out_bytes"]
        figures = {"seconds": time.perf_counter() - self.start, "memoryx": self.stats["memoryx_bytes"], "sent": sent}
        print(json.dumps(figures), flush=True)

    def on_train_end(self, *_: object) -> None:
        sys.stdin.read()  # Ending takes time from the runs that have a step left.


def train(run: str, sparsity: float, steps: int, accelerator: str) -> None:
    trainer = make_trainer(run, steps, accelerator, [Turns(), *([SparsityCallback(sparsity)] if sparsity else [])])
    torch.manual_seed(0)
    ids = torch.randint(VOCABULARY, (4 * steps, LENGTH))
    rows = [{"input_ids": each, "labels": each.roll(-1), "attention_mask": torch.ones_like(each)} for each in ids]
    with trainer.init_module():
        sizes = {"hidden_size": 1024, "num_hidden_layers": 9, "num_heads": 16, "filter_size": 4096}
        rates = {"dropout_rate": 0.0, "attention_dropout_rate": 0.0}
        module = LanguageModel(vocab_size=VOCABULARY, max_position_embeddings=LENGTH, **sizes, **rates)
    trainer.fit(module, DataLoader(rows, batch_size=4))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("levels", nargs="*", type=float, default=[0.9, 0.75, 0.5])
    parser.add_argument(
        "--run", default="host", choices=("host", "disk", "copy", "roomy-copy"), help="copies send bytes"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--accelerator", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--one", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one is not None:
        return train(options.run, options.one, 2 + options.rounds, options.accelerator)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    runs = {
        each: subprocess.Popen([sys.executable, *sys.argv, f"--one={each}"], **pipes) for each in [0, *options.levels]
    }

    def step(level: float) -> dict:
        print(file=runs[level].stdin, flush=True)
        return json.loads(runs[level].stdout.readline())

    # The first two rounds warm up.
    rounds = [{level: step(level) for level in [*runs][:: (-1) ** number]} for number in range(2 + options.rounds)][2:]
    dense = rounds[-1][0]
    print(f"Dense: {statistics.median(each[0]['seconds'] for each in rounds):.1f} s, {dense}")
    for level in options.levels:
        speeds = sorted(each[0]["seconds"] / each[level]["seconds"] for each in rounds)
        shares = {key: round(rounds[-1][level][key] / dense[key], 3) for key in ("memoryx", "sent") if dense[key]}
        print(f"{level:.0%}: speed {statistics.median(speeds):.2f} ({speeds[0]:.2f} to {speeds[-1]:.2f}), {shares}")


if __name__ == "__main__":
    main()
