"""The user's own code, which the pages take for granted. The tests save it as `my_project.py`."""

import lightning as L
import torch
from torch.utils.data import DataLoader


def points(batch_size=4):
    return DataLoader(torch.linspace(-1, 1, 64).view(16, 4), batch_size)


class Model(L.LightningModule):
    def __init__(self, hidden_size: int = 8):
        super().__init__()
        self.backbone, self.head = torch.nn.Linear(4, hidden_size), torch.nn.Linear(hidden_size, 4)

    def training_step(self, batch):
        return (self.head(self.backbone(batch).tanh()) - batch).square().mean()

    def validation_step(self, batch):
        self.log("held_out_loss", self.training_step(batch))

    test_step = validation_step

    def on_train_epoch_end(self):
        # Without a limit, Lightning trains for 1,000 epochs.
        self.trainer.should_stop = self.trainer.max_epochs == 1000

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def train_dataloader(self):
        return points()


class Data(L.LightningDataModule):
    def __init__(self, batch_size: int = 4):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return points(self.batch_size)

    val_dataloader = test_dataloader = train_dataloader
