"""Lets a new Trainer take up where another stopped, and looks at one that will never run."""

import contextlib
import csv
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.core.optimizer import _init_optimizers_and_lr_schedulers
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.trainer.configuration_validator import _verify_loop_configurations
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer

from lightning_wse.plugin._lightning.plain import plain
from lightning_wse.plugin._lightning.recorder import Phase, Recorder
from lightning_wse.plugin._patching import swapped

Place = dict[str, Any]
_BETWEEN_EPOCHS = (Phase.EPOCH, Phase.EPOCH_START, Phase.EPOCH_END)


def attach(trainer: Any, module: "pl.LightningModule", data: "pl.LightningDataModule | None", command: str) -> None:
    trainer.state.fn = TrainerFn(command)
    trainer.strategy.connect(module)
    trainer._data_connector.attach_data(module, datamodule=data)


def verify(trainer: "pl.Trainer") -> None:
    """That the attached module has the methods which the command needs."""
    _verify_loop_configurations(trainer)


def make_optimizers(module: "pl.LightningModule") -> list[Optimizer]:
    return _init_optimizers_and_lr_schedulers(module)[0]


def dump_checkpoint(trainer: "pl.Trainer") -> dict[str, Any]:
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def logged_steps(trainer: "pl.Trainer") -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def set_logged_steps(trainer: "pl.Trainer", steps: int) -> None:
    trainer.fit_loop.epoch_loop._batches_that_stepped = steps


def set_global_step(trainer: "pl.Trainer", steps: int) -> None:
    loop = trainer.fit_loop.epoch_loop
    for progress in (
        loop.automatic_optimization.optim_progress.optimizer.step,
        loop.manual_optimization.optim_step_progress,
    ):
        progress.total.ready = progress.total.completed = steps


def numbered_loggers(trainer: "pl.Trainer") -> dict[str, CSVLogger | TensorBoardLogger]:
    """Those that would choose a new folder, by the folder above it."""
    loggers = [each for each in trainer.loggers if isinstance(each, (CSVLogger, TensorBoardLogger))]
    return {f"{type(each).__name__} {each.root_dir}": each for each in loggers if each._version is None}


def set_version(logger: CSVLogger | TensorBoardLogger, version: int | str) -> None:
    logger._version = version


class _AppendingWriter(ExperimentWriter):
    def _check_log_dir_exists(self) -> None:
        """Lightning's own deletes the table."""
        if self._fs.isfile(self.metrics_file_path):
            with self._fs.open(self.metrics_file_path, "r", newline="") as file:
                self.metrics_keys = next(csv.reader(file), [])


def keep_tables(trainer: "pl.Trainer") -> None:
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger) and trainer.is_global_zero and os.path.isdir(logger.log_dir):
            logger._experiment = _AppendingWriter(logger.log_dir)


def random_states(trainer: "pl.Trainer") -> dict[str, Any]:
    states: dict[str, Any] = plain(Recorder(trainer).random_states())
    return states


def restore_random_states(trainer: "pl.Trainer", states: Mapping[str, Any]) -> None:
    Recorder(trainer).restore_random_states(dict(states))


def _recorder(trainer: "pl.Trainer") -> Recorder | None:
    fit = getattr(trainer.strategy, "_fit", None)
    return fit.recorder if fit else None


def place_at_end(trainer: "pl.Trainer") -> Place:
    """This rank's random state and place in the data, after a fit."""
    recorder, combined = _recorder(trainer), trainer.fit_loop._combined_loader
    end = recorder.frozen if recorder else None
    loaders = [] if combined is None else combined.flattened
    states = [each.state_dict() if hasattr(each, "state_dict") else None for each in loaders]
    place: Place = {"random": random_states(trainer), "loaders": [{"state": each} for each in states], "pass": None}
    batches = trainer.fit_loop.epoch_loop.batch_progress
    is_within = not batches.is_last_batch and batches.current.ready < trainer.num_training_batches
    place["within"] = batches.current.ready * is_within
    if end is not None:
        feed, progress = end["train"], end["batch_progress"]
        # Lightning reads one batch ahead from a loader with no length.
        marks = feed["fetches"][-1]["marks"] if feed["reads_ahead"] and feed["fetches"] else feed["marks"]
        over = end["phase"] in _BETWEEN_EPOCHS or progress["is_last_batch"]
        place["random"] = end["random"]
        place["pass"] = {
            "shape": feed["shape"],
            "generators": feed["generators"],
            "marks": None if over else marks,
            "batches": progress["current"]["ready"],
        }
        if not over:
            place["loaders"] = [{"state": mark["state"]} for mark in marks]
    result: Place = plain(place)
    return result


@contextlib.contextmanager
def continuing(
    trainer: "pl.Trainer", place: Place, tell: Callable[[str], None], *, random: bool, states: bool, within_pass: bool
) -> Iterator[None]:
    """Around a fit that starts at ``place``.

    Args:
        tell: Hears why, if an unfinished pass is given up.
        states: Whether loaders with `load_state_dict` get their state.
        within_pass: Whether the others finish the pass that they were in, as the first epoch.
    """
    loop, batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
    done: int | None = None  # The batches of the first epoch that are already used, once the loaders are built.

    def before_first_pass() -> None:
        nonlocal done
        type(loop)._load_combined_loader_states(loop)
        if done is not None:
            return
        done = _seek(trainer, place, tell, states, within_pass)
        if random:
            restore_random_states(trainer, place["random"])

    def reset() -> None:
        nonlocal done
        type(batches).reset(batches)
        if done:
            batches.batch_progress.current.increment_by(done)
            if random:
                restore_random_states(trainer, place["random"])
        done = 0

    with swapped(loop, _load_combined_loader_states=before_first_pass), swapped(batches, reset=reset):
        yield


def _seek(trainer: "pl.Trainer", place: Place, tell: Callable[[str], None], states: bool, within_pass: bool) -> int:
    recorder, combined, saved = _recorder(trainer), trainer.fit_loop._combined_loader, place["pass"]
    assert combined is not None
    loaders, within = combined.flattened, place.get("within", 0)
    if len(loaders) != len(place["loaders"]):
        states = within_pass = False
    stateful = [hasattr(each, "load_state_dict") for each in loaders]
    length = max(sized_len(each) or 0 for each in loaders)
    limit = trainer.limit_train_batches
    if isinstance(limit, float):
        limit = int(limit * length) if limit < 1 else float("inf")
    cut_short = within and length and _ends_by_epochs(trainer, min(length, limit), within)
    if recorder and saved and within_pass and not all(stateful) and recorder.train.shape() == saved["shape"]:
        recorder.train._restore_generators(saved["generators"])
        if saved["marks"] and saved["batches"] < limit and not cut_short:
            for position, mark in zip(recorder.train.positions, saved["marks"], strict=True):
                position.seek(mark)
            return int(saved["batches"])
    states = states and not cut_short
    for loader, has_state, earlier in zip(loaders, stateful, place["loaders"], strict=False):
        if states and has_state and earlier["state"] is not None:
            loader.load_state_dict(earlier["state"])
    if within and not (states and all(stateful)):
        unfollowed = within_pass and not (recorder and saved)
        other = "only `strategy: wse` follows an ordinary loader" if unfollowed else "the data or its batches differ"
        tell("max_epochs counts whole passes" if cut_short else other)
    return 0


def _ends_by_epochs(trainer: "pl.Trainer", length: float, used: int) -> bool:
    epochs, steps = trainer.max_epochs or -1, trainer.max_steps
    return epochs > 0 and (steps < 0 or steps * trainer.accumulate_grad_batches > epochs * length - used)
