"""A checkpoint that an earlier release saved without its frozen weights still resumes. It is never regenerated."""

from pathlib import Path

import lightning as L
import pytest
import torch
from harness import make_trainer
from torch.utils.data import DataLoader

FIXTURE = Path(__file__).parent / "v1" / "without-frozen.ckpt"


class Adapter(L.LightningModule):
    def __init__(self, shift=0):
        super().__init__()
        self.base = torch.nn.Parameter(torch.arange(12.0).view(4, 3).T / 8 + shift, requires_grad=False)
        self.adapter = torch.nn.Parameter(torch.zeros(4))

    def training_step(self, batch):
        return (batch @ (self.base + self.adapter)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD([self.adapter], lr=0.1, momentum=0.9)


def fit(path, module, epochs, **options):
    make_trainer(path, max_epochs=epochs).fit(module, DataLoader(torch.eye(3)), **options)
    return module


def test_it_resumes_to_the_weights_of_an_unbroken_plain_run():
    assert list(torch.load(FIXTURE, weights_only=True)["state_dict"]) == ["adapter"]
    resumed = fit("host", Adapter(), epochs=2, ckpt_path=FIXTURE)
    torch.testing.assert_close(resumed.state_dict(), fit("plain", Adapter(), epochs=2).state_dict())


def test_its_fingerprint_still_tells_another_base():
    with pytest.raises(ValueError, match="such as 'base'"):
        fit("host", Adapter(shift=1), epochs=2, ckpt_path=FIXTURE)
