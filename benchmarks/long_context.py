"""One training step of a small native Llama on one very long sequence. Prints its measurements as JSON."""

import argparse
import json

import lightning as L
import torch
from torch.utils.data import DataLoader
from workload_w import RUNS, Clock, make_trainer

from lightning_wse.models import SequentialDecoder


class NativeLlama(L.LightningModule):
    def __init__(self, hidden: int, **keys: object) -> None:
        super().__init__()
        self.model = SequentialDecoder(
            hidden_size=hidden,
            num_heads=hidden // 64,
            filter_size=hidden * 11 // 4,
            position_embedding_type="rotary",
            rotary_dim=64,
            norm_type="rmsnorm",
            nonlinearity="swiglu",
            dropout_rate=0.0,
            attention_dropout_rate=0.0,
            share_embedding_weights=False,
            use_ffn_bias=False,
            use_ffn_bias_in_attention=False,
            use_projection_bias_in_attention=False,
            **keys,
        )

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        labels = tokens[:, 1:]
        return self.model({"input_ids": tokens[:, :-1], "labels": labels, "attention_mask": torch.ones_like(labels)})

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=[*RUNS, "compiled"], help='"compiled" is "auto" with compile_blocks')
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=131_072)
    parser.add_argument("--window", type=int, default=1024)
    parser.add_argument("--vocabulary", type=int, default=128_256)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--layers", type=int, default=4)
    options = parser.parse_args()

    torch.manual_seed(0)
    tokens = torch.randint(options.vocabulary, (options.batch * options.steps, options.length + 1))
    clock, compiles = Clock(), options.run == "compiled"
    trainer = make_trainer("auto" if compiles else options.run, options.steps, callbacks=[clock])
    with trainer.init_module():
        module = NativeLlama(
            options.hidden,
            vocab_size=options.vocabulary,
            num_hidden_layers=options.layers,
            max_position_embeddings=options.length,
            attention_sliding_window_length=options.window,
            compile_blocks=compiles,
        )
    trainer.fit(module, DataLoader(tokens, batch_size=options.batch))
    print(json.dumps(clock.result()))


if __name__ == "__main__":
    main()
