"""The LightningModule that trains a decoder."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_wse import _summaries
from lightning_wse.models._config import DecoderConfig, ParallelConfig
from lightning_wse.models._decoder import Decoder, ParallelDecoder, SequentialDecoder
from lightning_wse.models._description import add_entry, inherit_origin, read_entry
from lightning_wse.models._drift import warn_of_drift
from lightning_wse.models._loss import ratio
from lightning_wse.models._metrics import EvalMetrics
from lightning_wse.models._moe import MoEConfig
from lightning_wse.models._parametrization import lr_adjustment_groups
from lightning_wse.models._transformers_decoder import TransformersDecoder
from lightning_wse.optim._base import RATE_FACTOR
from lightning_wse.optim._build import build_schedulers
from lightning_wse.optim._groups import rate_factors

# With AdamW as the default, a recipe's parser would hand its `weight_decay` on to any other class. The first member
# keeps AdamW as the class of arguments that are given without one.
OptimizerChoice = Callable[[Iterable], torch.optim.AdamW] | Callable[[Iterable], Optimizer] | None


class LanguageModel(LightningModule):
    """Trains a decoder, which is built from the remaining arguments and kept as `model`.

    Args:
        optimizer: Makes the optimizer from the parameters. By default torch's AdamW.
        lr_scheduler: Makes a scheduler from the optimizer. It advances after every optimizer step.
        parallel_blocks: Builds a `ParallelDecoder`, with its defaults, instead of a `SequentialDecoder`.
    """

    model: Decoder | TransformersDecoder

    def __init__(
        self,
        *,
        optimizer: OptimizerChoice = None,
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        parallel_blocks: bool = False,
        **decoder: Any,
    ) -> None:
        super().__init__()
        # An object or a callable among the hyperparameters would be pickled into every checkpoint.
        _plain_moe(decoder)
        self.save_hyperparameters(ignore=["optimizer", "lr_scheduler"])
        _check_kind(decoder, parallel_blocks)
        if parallel_blocks:
            self.model = ParallelDecoder(**decoder)
        else:
            self.model = SequentialDecoder(**decoder)
        self._train_with(optimizer, lr_scheduler)

    def _train_with(self, optimizer: OptimizerChoice, lr_scheduler: Callable[[Optimizer], LRScheduler] | None) -> None:
        self._make_optimizer = optimizer or torch.optim.AdamW
        self._make_scheduler = lr_scheduler
        self._metrics: dict[int | None, EvalMetrics | None] = {}  # By loader.

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        return self.model(batch)

    def setup(self, stage: str) -> None:
        self.model.new_metrics()  # So that a wrong `token_bytes` file fails before any training.

    def training_step(self, batch: Mapping[str, Tensor], batch_idx: int) -> Tensor:
        with self._logging_summaries(""):
            loss, token_losses = self.model(batch, output_token_losses=True)
        self.log("train_loss", loss, prog_bar=True)
        self.log("train_perplexity", ratio(token_losses.detach().sum(), batch["attention_mask"].count_nonzero()).exp())
        return loss

    def validation_step(self, batch: Mapping[str, Tensor], batch_idx: int, dataloader_idx: int | None = None) -> Tensor:
        return self._evaluate("val_", batch, dataloader_idx)

    def test_step(self, batch: Mapping[str, Tensor], batch_idx: int, dataloader_idx: int | None = None) -> Tensor:
        return self._evaluate("test_", batch, dataloader_idx)

    def predict_step(self, batch: Mapping[str, Tensor], batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """The likeliest next token at each position. Lightning keeps every prediction, and logits would not fit."""
        span, positions = batch.get("attention_span"), batch.get("position_ids")
        return self.model.logits(batch["input_ids"], attention_span=span, position_ids=positions).argmax(dim=-1)

    def on_validation_epoch_start(self) -> None:
        self._metrics.clear()

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("val_")

    def on_test_epoch_start(self) -> None:
        self._metrics.clear()

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test_")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        add_entry(checkpoint, self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        inherit_origin(self, checkpoint)
        warn_of_drift(read_entry(checkpoint), self, "the checkpoint")

    def lr_adjustment_groups(self) -> dict[str, tuple[list[str], float]]:
        """For each group, globs on parameter names and a factor on the learning rate."""
        return lr_adjustment_groups(self.model.config)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        groups = self._groups_by_rate()
        optimizer = self._make_optimizer(groups or self.parameters())
        if self._make_scheduler is None:
            for group in optimizer.param_groups if groups else ():
                group["lr"] = group["lr"] * group[RATE_FACTOR]
            return optimizer
        [scheduler] = build_schedulers(optimizer, self._make_scheduler) if groups else [self._make_scheduler(optimizer)]
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _groups_by_rate(self) -> list[dict[str, Any]]:
        """The optimizer's groups under muP, or none if all parameters learn at one rate."""
        groups: dict[float, list[Tensor]] = {}
        for parameter, factor in rate_factors(self).items():
            groups.setdefault(factor, []).append(parameter)
        return [{"params": parameters, RATE_FACTOR: by} for by, parameters in groups.items()]

    def _evaluate(self, prefix: str, batch: Mapping[str, Tensor], dataloader_idx: int | None) -> Tensor:
        if dataloader_idx not in self._metrics:
            self._metrics[dataloader_idx] = self.model.new_metrics()
        with self._logging_summaries(prefix, batch, sync_dist=True):
            loss = self.model(batch, metrics=self._metrics[dataloader_idx])
        self.log(f"{prefix}loss", loss, prog_bar=True, batch_size=len(batch["labels"]), sync_dist=True)
        return loss

    def _log_metrics(self, prefix: str) -> None:
        for index, metrics in self._metrics.items():
            # Lightning passes an index only when there are several loaders, and then marks the loss like this.
            suffix = "" if index is None else f"/dataloader_idx_{index}"
            for name, metric in metrics.named(prefix).items() if metrics else ():
                self.log(name + suffix, metric.compute(), sync_dist=True, add_dataloader_idx=False)

    def _logging_summaries(
        self, prefix: str, batch: Mapping[str, Tensor] | None = None, sync_dist: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """The routers' statistics go to Lightning's loggers, unless something else is collecting them."""
        if self.model.config.moe is None or _summaries.wanted():
            return contextlib.nullcontext()

        def log(name: str, value: Tensor) -> None:
            size = None if batch is None else len(batch["labels"])
            self.log(prefix + name, value.float().mean(), batch_size=size, sync_dist=sync_dist)

        return _summaries.collecting(log)


def _check_kind(keys: Mapping[str, Any], parallel: bool) -> None:
    """A recipe's parser knows the keys of both decoders, and not which of them is chosen."""
    for each in dataclasses.fields(ParallelConfig if parallel else DecoderConfig):
        if each.name in keys and not each.init:
            raise ValueError(f"{each.name} needs parallel_blocks={not parallel}. Change that, or remove the key.")


def _plain_moe(keys: dict[str, Any]) -> None:
    if isinstance(keys.get("moe"), MoEConfig):
        keys["moe"] = dataclasses.asdict(keys["moe"])
