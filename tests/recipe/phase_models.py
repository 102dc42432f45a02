"""A user's module for recipes of phases. `SEEN` and `STOP` let a test watch and interrupt the run."""

import os
import signal

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SEEN = []
STOP = {}  # By hook and step as the loggers count it: "fail", or a signal.


class Net(L.LightningModule):
    def __init__(self, width: int = 8, depth: int = 1, outputs: int = 1, dropout: float = 0.2, tied: bool = False):
        super().__init__()
        self.save_hyperparameters()
        self.outputs, self.dropout, self.tied = outputs, dropout, tied
        self.build()

    def build(self):
        width = self.hparams.width
        self.stem = nn.Linear(4, width)
        self.norm = nn.BatchNorm1d(width)
        self.body = nn.Sequential(*(nn.Linear(width, width) for _ in range(self.hparams.depth)))
        self.head = nn.Linear(width, self.outputs)
        self.register_buffer("scale", torch.linspace(1, 2, width), persistent=False)
        if self.tied:
            self.body[1].weight = self.body[0].weight

    def loss(self, batch):
        hidden = self.body(self.norm(self.stem(batch[0])) * self.scale).tanh()
        return (self.head(nn.functional.dropout(hidden, self.dropout, self.training)) - batch[1]).square().mean()

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("held_out", self.loss(batch))

    test_step = validation_step


class LateNet(Net):
    def build(self):
        pass

    def configure_model(self):
        super().build()


class NosyNet(Net):
    """Its constructor needs the values of its weights."""

    def build(self):
        super().build()
        self.largest = self.stem.weight.max().item()


class ProjectingNet(Net):
    """It has a random buffer that no checkpoint holds."""

    def build(self):
        super().build()
        self.scale = torch.rand(self.hparams.width)


class TunedNet(Net):
    """It has options, an optimizer and a checkpoint entry of its own, and can wrap its layers as LoRA does."""

    def __init__(self, options: dict | None = None, rate: float = 0.1, wrapped: bool = False, **sizes):
        super().__init__(**sizes)
        self.rate, self.generation = rate, 0
        if wrapped:
            self.inner = nn.ModuleDict({name: self._modules.pop(name) for name in list(self._modules)})
            self.inner.stem.requires_grad_(False)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.rate)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["generation"] = self.generation + 1

    def on_load_checkpoint(self, checkpoint):
        self.generation = self.hparams.generation = checkpoint["generation"]


class Points(L.LightningDataModule):
    def __init__(self, batch_size: int = 4, shift: float = 0.0):
        super().__init__()
        self.batch_size = batch_size
        self.points = TensorDataset(torch.randn(20, 4), torch.randn(20, 1) + shift)

    def train_dataloader(self):
        return DataLoader(self.points, batch_size=self.batch_size, shuffle=True)

    def test_dataloader(self):
        return DataLoader(self.points, batch_size=20)


def copies(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


class Watch(L.Callback):
    """Adds one entry to `SEEN` for each phase."""

    def setup(self, trainer, module, stage):
        SEEN.append({"stage": stage.value, "batches": [], "rates": [], "steps": []})

    def on_train_start(self, trainer, module):
        SEEN[-1] |= {"start": copies(module), "addresses_at_start": self.addresses(trainer, module)}
        SEEN[-1] |= {"bytes": trainer.accelerator.get_device_stats("cpu").get("memoryx_bytes")}
        SEEN[-1] |= {"scale": trainer.scaler and trainer.scaler.get_scale()}

    def addresses(self, trainer, module):
        found = {name: each.data_ptr() for name, each in module.named_parameters()}
        for name, each in module.named_parameters():
            state = trainer.optimizers[0].state.get(each, {})
            found |= {f"{name}/{key}": value.data_ptr() for key, value in state.items() if value.dim()}
        return found

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.stop("batch", trainer)
        SEEN[-1]["batches"].append(batch)
        SEEN[-1]["rates"].append(trainer.optimizers[0].param_groups[0]["lr"])
        SEEN[-1]["steps"].append(trainer.global_step)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        SEEN[-1]["held"] = trainer.accelerator.get_device_stats("cpu").get("memoryx_bytes")

    def on_train_end(self, trainer, module):
        SEEN[-1] |= {"addresses_at_end": self.addresses(trainer, module)}

    def teardown(self, trainer, module, stage):
        SEEN[-1] |= {"end": copies(module), "metrics": dict(trainer.callback_metrics), "hparams": dict(module.hparams)}
        self.stop("end", trainer)

    def stop(self, hook, trainer):
        how = STOP.pop((hook, trainer.fit_loop.epoch_loop._batches_that_stepped), None)
        if how == "fail":
            raise RuntimeError("stopped by the test")
        if how is not None:
            os.kill(os.getpid(), how or signal.SIGTERM)
