"""Trains a small Llama-style model in float32 and in each 16-bit form, and compares losses and step times."""

import argparse
import statistics
import tempfile
import time

import lightning as L
import torch
from workload_w import Clock

from lightning_wse import WSEPrecision, WSEStrategy
from lightning_wse.data import PydocDataModule
from lightning_wse.models import LanguageModel
from lightning_wse.plugin._precision import widen_if_slow

RUNS = {
    "float32": dict,
    "cbfloat16": lambda: {"plugins": WSEPrecision()},
    "cbfloat16, overflow": lambda: {"plugins": WSEPrecision()},
    "bf16-mixed, in a recipe": lambda: {"precision": "bf16-mixed"},
}


class Model(LanguageModel):
    spike_at = -1

    def training_step(self, batch: dict, batch_idx: int) -> torch.Tensor:
        return super().training_step(batch, batch_idx) * (1e20 if self.global_step == self.spike_at else 1)


def train(run: str, steps: int, options: argparse.Namespace) -> tuple[float, float, float | None]:
    """The validation loss, the median step time and the last loss scale."""
    L.seed_everything(options.seed, verbose=False)
    model = Model(
        vocab_size=256,
        hidden_size=options.hidden,
        num_hidden_layers=2,
        num_heads=4,
        filter_size=options.hidden * 11 // 4,
        max_position_embeddings=128,
        position_embedding_type="rotary",
        rotary_dim=options.hidden // 4,
        norm_type="rmsnorm",
        nonlinearity="swiglu",
        dropout_rate=0.0,
        attention_dropout_rate=0.0,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=1.5e-3, betas=(0.9, 0.95)),
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps),
    )
    model.spike_at = steps // 2 if "overflow" in run else -1
    trainer = L.Trainer(
        strategy=WSEStrategy(memoryx=options.memoryx) if options.memoryx else "auto",
        accelerator=options.accelerator,
        devices=1,
        max_epochs=-1,
        max_steps=steps,
        check_val_every_n_epoch=10**6,
        num_sanity_val_steps=0,
        gradient_clip_val=1.0,
        callbacks=[clock := Clock()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **RUNS[run](),
    )
    widen_if_slow(trainer.strategy.root_device, trainer.precision_plugin)
    with tempfile.TemporaryDirectory() as folder:
        data = PydocDataModule(data_dir=folder, batch_size=8)
        trainer.fit(model, data)
        loss = trainer.validate(model, data, verbose=False)[0]["val_loss"]
    return loss, statistics.median(clock.seconds[1:]), trainer.scaler and trainer.scaler.get_scale()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="for the losses; 0 leaves them out")
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--memoryx", choices=("host", "disk"), help="by default nothing is streamed")
    parser.add_argument("--accelerator", default="cpu", choices=("cpu", "cuda"))
    options, start = parser.parse_args(), time.perf_counter()
    for run in RUNS if options.steps else ():
        loss, _, scale = train(run, options.steps, options)
        print(f"{run}: loss {loss:.4f}, loss scale {scale}", flush=True)
    timed = [run for run in RUNS if "overflow" not in run]
    rounds = [{run: train(run, 25, options)[1] for run in timed[:: (-1) ** number]} for number in range(5)]
    for run in timed:
        ratios = sorted(each[run] / each["float32"] for each in rounds)
        seconds = statistics.median(each[run] for each in rounds)
        print(f"{run}: {seconds * 1000:.0f} ms, {ratios[2]:.2f} of float32 ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    print(f"in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
