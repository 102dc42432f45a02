"""A fully connected classifier of digits. It is plain Lightning, but for the Trainer's `strategy`."""

import argparse

import digits
import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from lightning_wse import WSEStrategy


class FullyConnected(L.LightningModule):
    def __init__(self, width=256, depth=3, dropout=0.1):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten())
        for inputs in [28 * 28] + [width] * (depth - 1):
            self.layers.extend([nn.Linear(inputs, width), nn.ReLU(), nn.Dropout(dropout)])
        self.layers.append(nn.Linear(width, 10))

    def forward(self, images):
        return self.layers(images)

    def training_step(self, batch):
        images, labels = batch
        loss = F.cross_entropy(self(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        self.log("accuracy", (self(images).argmax(1) == labels).float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=2e-3)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with MNIST's four IDX files; without one, digits are generated")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--plain", action="store_true", help="train without streaming, to compare")
    args = parser.parse_args(argv)
    try:
        train, held_out = digits.loaders(args.data, batch_size=64)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    L.seed_everything(0)
    model = FullyConnected()
    trainer = L.Trainer(
        strategy="auto" if args.plain else WSEStrategy(memoryx="disk"),  # The one change.
        max_epochs=args.epochs,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, train, held_out)
    return model


if __name__ == "__main__":
    main()
