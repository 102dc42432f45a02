"""Where a running Trainer stands, for callbacks that count steps as its loggers do."""

from typing import Any

import lightning.pytorch as pl
from torch import Tensor


def logger_step(trainer: "pl.Trainer") -> int:
    """The step that Lightning gives its loggers. It counts a batch only once the validation after it is over."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def accumulating(trainer: "pl.Trainer") -> bool:
    return trainer.fit_loop._should_accumulate()


def last_training_batch(trainer: "pl.Trainer") -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def last_validation_batch(trainer: "pl.Trainer") -> bool:
    return trainer._evaluation_loop.batch_progress.is_last_batch


def given_loaders(trainer: "pl.Trainer") -> tuple[Any, Any]:
    """The training and validation loaders that `fit` was called with. None for those that a hook will build."""
    sources = (trainer.fit_loop._data_source, trainer.fit_loop.epoch_loop.val_loop._data_source)
    train, validation = (None if source.is_module() else source.instance for source in sources)
    return train, validation


def validation_loaders(trainer: "pl.Trainer") -> list[Any]:
    combined = trainer._evaluation_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def offer_to_monitors(trainer: "pl.Trainer", values: dict[str, Tensor]) -> None:
    """Adds to `callback_metrics`. Reading that property may compute metrics across ranks."""
    trainer._logger_connector._callback_metrics.update(values)


def rewind_epoch(fit_loop: dict[str, Any]) -> None:
    """Edits a saved loop, so that an unfinished epoch starts again from its first batch. The step counts stay."""
    fit_loop["state_dict"].pop("combined_loader", None)
    batches = fit_loop["epoch_loop.batch_progress"]
    if batches["is_last_batch"]:
        return
    # Saved at the end of a batch. Lightning would count that batch on restarting, as the new epoch's first.
    fit_loop["epoch_loop.state_dict"]["_batches_that_stepped"] += (
        batches["total"]["processed"] - batches["total"]["completed"]
    )
    batches["total"] = dict.fromkeys(batches["total"], batches["total"]["processed"])
    batches["current"] = dict.fromkeys(batches["current"], 0)
