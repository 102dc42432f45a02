"""A residual network with batch normalisation. It is plain Lightning, but for the Trainer's `strategy`."""

import argparse

import digits
import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from lightning_wse import WSEStrategy


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs  # A stage doubles the channels and halves the sides.
        self.first, self.second = convolution(inputs, outputs, 3, stride), convolution(outputs, outputs, 3)
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return F.relu(self.second(F.relu(self.first(x), inplace=True)) + self.shortcut(x), inplace=True)


class ResNet(L.LightningModule):
    """With a width of 64, the defaults give ResNet-18's stages, on a stem for small images."""

    def __init__(self, width=16, stages=(2, 2, 2, 2), channels=1, classes=10):
        super().__init__()
        self.layers = nn.Sequential(convolution(channels, width, 3), nn.ReLU(inplace=True))
        inputs = width
        for stage, blocks in enumerate(stages):
            for _ in range(blocks):
                self.layers.append(Block(inputs, inputs := width * 2**stage))
        self.layers.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes)])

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
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with MNIST's four IDX files; without one, digits are generated")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--plain", action="store_true", help="train without streaming, to compare")
    args = parser.parse_args(argv)
    try:
        train, held_out = digits.loaders(args.data, batch_size=64)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    L.seed_everything(0)
    model = ResNet()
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
