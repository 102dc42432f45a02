"""Micro-batches as Levanter weighs them."""

import lightning.pytorch as pl

from lightning_wse._checks import check_counts
from lightning_wse.callbacks._flags import MICRO_BATCH_SIZE, ScopedTrainFlags
from lightning_wse.callbacks._view import TrainerView
from lightning_wse.data import ScheduledDataModule


class EqualMicroBatches(ScopedTrainFlags):
    """Splits each training batch. Its loss is the mean of the parts' losses, however many tokens each has scored.

    Args:
        size: Samples in a micro-batch, on each device.
    """

    def __init__(self, size: int) -> None:
        check_counts(1, size=size)
        super().__init__({MICRO_BATCH_SIZE: size})
        self.size = size

    def pre_setup(self, trainer: TrainerView) -> None:
        lightning: pl.Trainer | None = trainer._lightning
        data = getattr(lightning, "datamodule", None)
        if isinstance(data, ScheduledDataModule) and lightning is not None and lightning.state.fn == "fit":
            data._schedule.check_shared(data._share()[1], self.size)


def weighs_equally(trainer: TrainerView, command: str) -> bool:
    return command == "fit" and trainer.get_callback(EqualMicroBatches) is not None
