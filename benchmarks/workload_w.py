"""One training run of workload W, or of a Llama of another shape, in this process. Prints its measurements as JSON."""

import argparse
import json
import resource
import statistics
import tempfile
import time
from pathlib import Path

import lightning as L
import psutil
import torch
from peers import OffloadingStrategy, shard_with_offload, train_with_deepspeed
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

LENGTH, VOCABULARY = 256, 8192


def streamed(**options: str) -> object:
    from lightning_wse import WSEStrategy  # The other runs do not pay for it.

    return WSEStrategy(**options)


def averaging(is_wanted: bool) -> list:
    if not is_wanted:
        return []
    from lightning_wse.callbacks import WeightEMA

    return [WeightEMA(0.99)]


RUNS = {
    "plain": lambda: "auto",
    "fsdp2": OffloadingStrategy,
    "auto": streamed,
    "disk": lambda: streamed(memoryx="disk"),
    "host": lambda: streamed(memoryx="host"),
    "host-8GiB": lambda: streamed(memoryx="host", device_budget="8GiB"),
    "copy": lambda: streamed(memoryx="host", transfer="copy"),
    "roomy-copy": lambda: streamed(memoryx="host", transfer="copy", device_budget="2GiB"),
}


class Llama(L.LightningModule):
    def __init__(self, layers: int, hidden: int, fused: bool = False, recompute: bool = False, **shape: int) -> None:
        super().__init__()
        shape = {"intermediate_size": hidden * 11 // 4, "num_attention_heads": hidden // 64} | shape
        shape.setdefault("vocab_size", VOCABULARY)
        self.model = LlamaForCausalLM(
            LlamaConfig(hidden_size=hidden, num_hidden_layers=layers, use_cache=False, **shape)
        )
        self.fused = fused
        if recompute:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=tokens, labels=tokens).loss

    def validation_step(self, tokens: torch.Tensor) -> None:
        self.log("val_loss", self.training_step(tokens))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=self.fused or None)

    def configure_gradient_clipping(self, optimizer: torch.optim.Optimizer, *args: object, **kwargs: object) -> None:
        if self.fused:  # Under mixed precision Lightning refuses to clip for it, even with no loss scaler.
            torch.nn.utils.clip_grad_norm_(self.parameters(), self.trainer.gradient_clip_val)
        else:
            super().configure_gradient_clipping(optimizer, *args, **kwargs)


class Sharded(Llama):
    def configure_model(self) -> None:
        shard_with_offload(self.model, self.device_mesh["data_parallel"])


class Planned(Llama):
    """With its data, for `lightning-wse plan`."""

    def __init__(self, layers: int, hidden: int, batch: int) -> None:
        super().__init__(layers, hidden)
        self.batch = batch

    def train_dataloader(self) -> DataLoader:
        return DataLoader(torch.randint(VOCABULARY, (self.batch, LENGTH)), batch_size=self.batch)


class Clock(L.Callback):
    """Times from the end of one step to the end of the next, so that nothing between steps is left out."""

    def on_train_start(self, *_: object) -> None:
        self.seconds: list[float] = []
        self.losses: list[float] = []
        self.disk: list[tuple[int, int]] = []
        self.last = time.perf_counter()

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, outputs: dict, *_: object) -> None:
        self.note(outputs["loss"])

    def note(self, loss: torch.Tensor) -> None:
        self.losses.append(loss.item())
        now, disk = time.perf_counter(), psutil.disk_io_counters()
        self.seconds.append(now - self.last)
        self.disk.append((disk.read_bytes, disk.write_bytes))
        self.last = now

    def result(self) -> dict:
        """Without the first step. Bytes are those of the machine's disks, since the kernel does the writing."""
        read, written = (
            (last - first) / max(len(self.disk) - 1, 1) for first, last in zip(self.disk[0], self.disk[-1], strict=True)
        )
        return {
            "seconds": statistics.median(self.seconds[1:] or self.seconds),
            "peak_rss": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            "peak_device": torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0,
            "read": read,
            "written": written,
            "steps": self.seconds,
            "losses": self.losses,
        }


def make_trainer(
    run: str, steps: int, accelerator: str = "cpu", callbacks: list | None = None, **options: object
) -> L.Trainer:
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
        **options,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=[*RUNS, "deepspeed"])
    parser.add_argument("--steps", type=int, default=5, help="the first is a warm-up, and is not in the median")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--shape", type=json.loads, default={}, help="more of LlamaConfig's keys, as JSON")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=LENGTH)
    parser.add_argument("--fused", action="store_true", help="use the fused kernel of AdamW")
    parser.add_argument("--ema", action="store_true", help="keep a moving average of the weights")
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--accelerator", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--finish", action="store_true", help="then save the weights, and validate")
    parser.add_argument("--peer", type=json.loads, default={}, help="other settings of DeepSpeed's, as JSON")
    options = parser.parse_args()
    for name in ("fused", "ema", "precision", "accelerator", "finish") if options.run == "deepspeed" else ("peer",):
        if getattr(options, name) != parser.get_default(name):
            parser.error(f"--{name} does not apply to the {options.run} run. Leave it out.")

    def build() -> Llama:
        kind = Sharded if options.run == "fsdp2" else Llama
        return kind(options.layers, options.hidden, options.fused, options.recompute, **options.shape)

    torch.manual_seed(0)
    tokens = torch.randint(options.shape.get("vocab_size", VOCABULARY), (options.batch * options.steps, options.length))
    clock, loader, extra = Clock(), DataLoader(tokens, batch_size=options.batch), {}
    if options.run == "deepspeed":
        train_with_deepspeed(build, loader, clock, options.peer)
    else:
        callbacks = [*averaging(options.ema), clock]
        trainer = make_trainer(options.run, options.steps, options.accelerator, callbacks, precision=options.precision)
        with trainer.init_module():
            module = build()
        trainer.fit(module, loader)
    if options.finish:
        with tempfile.TemporaryDirectory() as folder:
            trainer.save_checkpoint(path := Path(folder, "weights.ckpt"), weights_only=True)
            extra["saved"] = path.stat().st_size
        extra |= trainer.validate(module, DataLoader(tokens[:1]), verbose=False)[0]
    print(json.dumps(clock.result() | extra))


if __name__ == "__main__":
    main()
