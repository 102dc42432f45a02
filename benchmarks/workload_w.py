"""One training run of workload W in this process. Prints its measurements as JSON."""

import argparse
import json
import resource
import statistics
import time

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_wse import WSEStrategy

LENGTH, VOCABULARY = 256, 8192
RUNS = {
    "plain": lambda: "auto",
    "auto": WSEStrategy,
    "disk": lambda: WSEStrategy(memoryx="disk"),
    "host": lambda: WSEStrategy(memoryx="host"),
    "copy": lambda: WSEStrategy(memoryx="host", transfer="copy"),
    "roomy-copy": lambda: WSEStrategy(memoryx="host", transfer="copy", device_budget="2GiB"),
}


class Llama(L.LightningModule):
    def __init__(self, layers: int, hidden: int) -> None:
        super().__init__()
        config = LlamaConfig(
            hidden_size=hidden,
            num_hidden_layers=layers,
            intermediate_size=hidden * 11 // 4,
            num_attention_heads=hidden // 64,
            vocab_size=VOCABULARY,
            use_cache=False,
        )
        self.model = LlamaForCausalLM(config)

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=tokens, labels=tokens).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


class Planned(Llama):
    """With its data, for `lightning-wse plan`."""

    def __init__(self, layers: int, hidden: int, batch: int) -> None:
        super().__init__(layers, hidden)
        self.batch = batch

    def train_dataloader(self) -> DataLoader:
        return DataLoader(torch.randint(VOCABULARY, (self.batch, LENGTH)), batch_size=self.batch)


class Clock(L.Callback):
    """Times from the end of one step to the end of the next, so that nothing between steps is left out."""

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.seconds: list[float] = []
        self.losses: list[float] = []
        self.last = time.perf_counter()

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, outputs: dict, *_: object) -> None:
        self.losses.append(outputs["loss"].item())
        now = time.perf_counter()
        self.seconds.append(now - self.last)
        self.last = now


def make_trainer(run: str, steps: int, accelerator: str = "cpu", callbacks: list | None = None) -> L.Trainer:
    return L.Trainer(
        strategy=RUNS[run](),
        accelerator=accelerator,
        devices=1,
        max_steps=steps,
        gradient_clip_val=1.0,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=RUNS)
    parser.add_argument("--steps", type=int, default=5, help="the first is a warm-up, and is not in the median")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--accelerator", default="cpu", choices=("cpu", "cuda"))
    options = parser.parse_args()

    clock = Clock()
    trainer = make_trainer(options.run, options.steps, options.accelerator, [clock])
    torch.manual_seed(0)
    tokens = torch.randint(VOCABULARY, (options.batch * options.steps, LENGTH))
    with trainer.init_module():
        module = Llama(options.layers, options.hidden)
    trainer.fit(module, DataLoader(tokens, batch_size=options.batch))
    result = {
        "seconds": statistics.median(clock.seconds[1:]),
        "peak_rss": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "steps": clock.seconds,
        "losses": clock.losses,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
