"""A decoder of 121M parameters at 1,024 tokens a step, sparse against dense. Each run is a fresh process."""

import argparse
import json
import statistics
import subprocess
import sys

import lightning as L
import torch
from torch.utils.data import DataLoader
from workload_w import LENGTH, VOCABULARY, Clock, make_trainer

from lightning_wse.callbacks import SparsityCallback
from lightning_wse.models import LanguageModel


class Peak(L.Callback):
    def on_before_optimizer_step(self, trainer: L.Trainer, *_: object) -> None:
        self.stats = trainer.accelerator.get_device_stats(trainer.strategy.root_device)


def train(run: str, sparsity: float, steps: int, accelerator: str) -> dict:
    callbacks = [clock := Clock(), peak := Peak(), *([SparsityCallback(sparsity)] if sparsity else [])]
    trainer = make_trainer(run, steps, accelerator, callbacks)
    torch.manual_seed(0)
    ids = torch.randint(VOCABULARY, (4 * steps, LENGTH))
    rows = [{"input_ids": each, "labels": each.roll(-1), "attention_mask": torch.ones_like(each)} for each in ids]
    with trainer.init_module():
        sizes = {"hidden_size": 1024, "num_hidden_layers": 9, "num_heads": 16, "filter_size": 4096}
        rates = {"dropout_rate": 0.0, "attention_dropout_rate": 0.0}
        module = LanguageModel(vocab_size=VOCABULARY, max_position_embeddings=LENGTH, **sizes, **rates)
    trainer.fit(module, DataLoader(rows, batch_size=4))
    sent = peak.stats["streamed_in_bytes"] + peak.stats["streamed_out_bytes"]
    return {"seconds": statistics.median(clock.seconds[1:]), "memoryx": peak.stats["memoryx_bytes"], "sent": sent}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("levels", nargs="*", type=float, default=[0.9, 0.75, 0.5])
    parser.add_argument("--run", default="host", choices=("host", "disk", "copy"), help="bytes are sent under copy")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--accelerator", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--one", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one is not None:
        print(json.dumps(train(options.run, options.one, options.steps, options.accelerator)))
        return

    def measure(level: float) -> dict:
        done = subprocess.run([sys.executable, *sys.argv, f"--one={level}"], capture_output=True, check=True)
        return json.loads(done.stdout.splitlines()[-1])

    order = [*options.levels[:1], 0.0, *options.levels[1:]]
    rounds = [{level: measure(level) for level in order[:: (-1) ** number]} for number in range(options.rounds)]
    print(f"Dense: {statistics.median(each[0]['seconds'] for each in rounds):.1f} s, {rounds[0][0]}")
    for level in options.levels:
        speeds = sorted(each[0]["seconds"] / each[level]["seconds"] for each in rounds)
        shares = {key: round(rounds[0][level][key] / value, 3) for key, value in rounds[0][0].items() if value}
        print(f"{level:.0%}: speed {statistics.median(speeds):.2f} ({speeds[0]:.2f} to {speeds[-1]:.2f}), {shares}")


if __name__ == "__main__":
    main()
