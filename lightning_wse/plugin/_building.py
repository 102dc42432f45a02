"""Where a run's model is built."""

import contextlib
from collections.abc import Iterator

import torch
from lightning.pytorch import Trainer

from lightning_wse.plugin._strategy import WSEStrategy


@contextlib.contextmanager
def born_in_memoryx(trainer: Trainer | None) -> Iterator[None]:
    if trainer is None or not isinstance(trainer.strategy, WSEStrategy):
        # Other strategies would build on the GPU, whose generator gives other weights than LightningCLI's.
        yield
        return
    dtype = torch.get_default_dtype()
    with trainer.init_module():
        # True half precision changes the default dtype, and with it the random weights. Setup converts them later.
        # `init_module` restores the dtype when it ends.
        torch.set_default_dtype(dtype)
        yield
