"""Lets a LightningModule decide what its Trainer reads, when it validates, and at which step it stands."""

from typing import Any

import lightning.pytorch as pl


def take_over_loaders(trainer: "pl.Trainer") -> tuple[Any, Any]:
    """The training and validation loaders that the run was given. From now on Lightning asks the module instead."""
    fitting = trainer.state.fn == "fit"
    validation = trainer.fit_loop.epoch_loop.val_loop if fitting else trainer.validate_loop
    loaders: list[Any] = [None, None]
    for index, loop, name in ((0, trainer.fit_loop, "train_dataloader"), (1, validation, "val_dataloader")):
        source = loop._data_source
        if (index or fitting) and source.instance is not trainer.lightning_module and source.is_defined():
            loaders[index] = source.dataloader()
        source.instance, source.name = trainer.lightning_module, name
    return loaders[0], loaders[1]


def set_global_step(trainer: "pl.Trainer", step: int) -> None:
    """For manual optimization that steps the optimizer itself."""
    loop = trainer.fit_loop.epoch_loop
    loop.manual_optimization.optim_step_progress.total.completed = loop._batches_that_stepped = step


def validate_after_this_batch(trainer: "pl.Trainer", due: bool) -> None:
    trainer.val_check_batch = 1 if due else 2**62
