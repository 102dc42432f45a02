"""The LightningModule that trains a decoder."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_wse.models._perplexity import Perplexity, perplexity
from lightning_wse.models._sequential_decoder import SequentialDecoder


class LanguageModel(LightningModule):
    """Trains a `SequentialDecoder`, which is built from the remaining arguments and kept as `model`.

    Args:
        optimizer: Makes the optimizer from the parameters.
        lr_scheduler: Makes a scheduler from the optimizer. It advances after every optimizer step.
    """

    def __init__(
        self,
        *,
        optimizer: Callable[[Iterable], Optimizer] = torch.optim.AdamW,
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        **decoder: Any,
    ) -> None:
        super().__init__()
        # A callable among the hyperparameters would be pickled into every checkpoint.
        self.save_hyperparameters(ignore=["optimizer", "lr_scheduler"])
        self.model = SequentialDecoder(**decoder)
        self._make_optimizer = optimizer
        self._make_scheduler = lr_scheduler
        # By logged name. Not submodules, whose sums a 16-bit model would round.
        self._perplexities: dict[str, Perplexity] = {}

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        return self.model(batch)

    def training_step(self, batch: Mapping[str, Tensor], batch_idx: int) -> Tensor:
        loss, token_losses = self.model(batch, output_token_losses=True)
        self.log("train_loss", loss, prog_bar=True)
        self.log("train_perplexity", perplexity(token_losses.detach().sum(), batch["attention_mask"].count_nonzero()))
        return loss

    def validation_step(self, batch: Mapping[str, Tensor], batch_idx: int, dataloader_idx: int | None = None) -> Tensor:
        return self._evaluate("val", batch, dataloader_idx)

    def test_step(self, batch: Mapping[str, Tensor], batch_idx: int, dataloader_idx: int | None = None) -> Tensor:
        return self._evaluate("test", batch, dataloader_idx)

    def predict_step(self, batch: Mapping[str, Tensor], batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """The likeliest next token at each position. Lightning keeps every prediction, and logits would not fit."""
        return self.model.logits(batch["input_ids"]).argmax(dim=-1)

    def on_validation_epoch_start(self) -> None:
        self._perplexities.clear()

    def on_validation_epoch_end(self) -> None:
        self._log_perplexities()

    def on_test_epoch_start(self) -> None:
        self._perplexities.clear()

    def on_test_epoch_end(self) -> None:
        self._log_perplexities()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self._make_optimizer(self.parameters())
        if self._make_scheduler is None:
            return optimizer
        scheduler = self._make_scheduler(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _evaluate(self, stage: str, batch: Mapping[str, Tensor], dataloader_idx: int | None) -> Tensor:
        loss, token_losses = self.model(batch, output_token_losses=True)
        self.log(f"{stage}_loss", loss, prog_bar=True, batch_size=len(token_losses), sync_dist=True)
        # Lightning passes an index only when there are several loaders, and then marks the loss like this.
        name = f"{stage}_perplexity" + ("" if dataloader_idx is None else f"/dataloader_idx_{dataloader_idx}")
        if name not in self._perplexities:
            self._perplexities[name] = Perplexity().to(token_losses.device)
        self._perplexities[name].update(token_losses, batch["attention_mask"])
        return loss

    def _log_perplexities(self) -> None:
        for name, metric in self._perplexities.items():
            self.log(name, metric.compute(), sync_dist=True, add_dataloader_idx=False)
