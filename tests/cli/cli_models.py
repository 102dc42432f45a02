"""A user's module: the tests copy it into the working directory and name its classes in recipes."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(L.LightningModule):
    def __init__(self, width: int = 8, scale: float = 1.0, fail_in: str = ""):
        super().__init__()
        self.save_hyperparameters()
        if fail_in == "init":
            raise ValueError("the user's own fault")
        self.net = self.layers()

    def layers(self):
        net = nn.Sequential(nn.Linear(4, self.hparams.width), nn.Tanh(), nn.Linear(self.hparams.width, 1))
        nn.init.normal_(net[0].weight)
        return net

    def loss(self, batch):
        inputs, targets = batch
        return self.hparams.scale * nn.functional.mse_loss(self.net(inputs), targets)

    def training_step(self, batch):
        if self.hparams.fail_in == "step":
            raise ValueError("the user's own fault")
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("loss", self.loss(batch))

    def test_step(self, batch):
        self.log("loss", self.loss(batch))

    def predict_step(self, batch):
        return self.loss(batch)


class LateRegressor(Regressor):
    def layers(self):
        return None

    def configure_model(self):
        self.net = super().layers()


class SelfContained(Regressor):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        return Points().train_dataloader()


class Points(L.LightningDataModule):
    def __init__(self, batch_size: int = 4):
        super().__init__()
        self.save_hyperparameters()
        self.points = TensorDataset(torch.randn(16, 4), torch.randn(16, 1))

    def train_dataloader(self):
        return DataLoader(self.points, batch_size=self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.points, batch_size=self.hparams.batch_size)

    test_dataloader = predict_dataloader = val_dataloader


class Report(L.Callback):
    """Writes what the run used to report.pt."""

    def teardown(self, trainer, pl_module, stage):
        report = {
            "stage": stage.value,
            "strategy": type(trainer.strategy).__name__,
            "step": trainer.global_step,
            "hparams": dict(pl_module.hparams),
            "weights": {name: value.clone() for name, value in pl_module.state_dict().items()},
            "data": trainer.datamodule and trainer.datamodule.points.tensors[0],
        }
        torch.save(report, "report.pt")


class BrokenLogger(L.pytorch.loggers.CSVLogger):
    def __init__(self):
        raise KeyError("the user's own fault")


class Huge(Regressor):
    def layers(self):
        return nn.Linear(2**24, 2**24)
