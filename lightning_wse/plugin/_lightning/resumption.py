"""Takes a new process to the moment that a `Recorder` captured, and runs what was still due there."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ProgressBar, StochasticWeightAveraging

from lightning_wse.plugin._lightning import hooks, logged, swa
from lightning_wse.plugin._lightning.feed import forgotten
from lightning_wse.plugin._lightning.recorder import Phase, Recorder, Snapshot
from lightning_wse.plugin._patching import swapped

_AFTER_A_STEP = (Phase.SCHEDULERS, Phase.BATCH_END, Phase.VALIDATION, Phase.VALIDATION_END)


class Resumption:
    """Lightning's own restart guesses the moment from its counters, and skips or repeats hooks. This replaces it.

    Args:
        obstacle: Why ``saved`` does not describe this rank, if it does not.
        counters: Lightning's own, as they were at the save.
    """

    def __init__(self, recorder: Recorder, saved: Snapshot, obstacle: str | None, counters: dict[str, Any]) -> None:
        self.counters = counters
        self._recorder = recorder
        self._trainer: Any = recorder.trainer
        self._loop = recorder.trainer.fit_loop
        self._saved = saved
        self._obstacle = obstacle
        self._batch: Any = None
        self.phase = Phase(saved["phase"])
        self.settings = saved["settings"]
        self.owes_end: bool = saved["owes_end"]
        self.pending: list[str] | None = saved["pending"]
        self.inexact: list[str] = list(saved["inexact"])

    @property
    def inside_epoch(self) -> bool:
        return self.phase not in (Phase.EPOCH, Phase.EPOCH_START)

    @property
    def owes_hooks(self) -> bool:
        """Whether a run that has made its last step still has something to do."""
        return not self._saved.get("cut") and self.phase in _AFTER_A_STEP

    def restore_counters(self) -> None:
        loop, saved = self._loop, self._saved
        epoch_loop = loop.epoch_loop
        loop.epoch_progress.load_state_dict(saved["epoch_progress"])
        epoch_loop.batch_progress.load_state_dict(saved["batch_progress"])
        epoch_loop._batches_that_stepped = saved["batches_that_stepped"]
        self._trainer.should_stop |= saved["should_stop"]
        steps = epoch_loop.automatic_optimization.optim_progress.optimizer.step
        if self.phase is Phase.SCHEDULERS and steps.total.ready > steps.total.completed:
            steps.increment_completed()
        steps.total.reset_on_restart()
        for each in (loop, epoch_loop, epoch_loop.val_loop):
            each.on_iteration_done()
        loop._combined_loader_states_to_load = []
        named = hooks.named_callbacks(self._trainer)
        for name in named.keys() & saved["savers"].keys():
            step, deferred = saved["savers"][name]
            vars(named[name]).update(_last_global_step_saved=step, _defer_save_until_validation=deferred)

    def build_loaders(self) -> None:
        """As the stopped run last built them: `train_dataloader` may read the epoch, and draw random numbers."""
        loop, origin = self._loop, self._saved["loader_origin"]
        self._recorder.train.asleep = True
        loop._combined_loader = None
        if self._obstacle is None:
            self._recorder.globals.restore(origin["random"])
        with swapped(loop.epoch_progress.current, completed=origin["epoch"]):
            loop.setup_data()

    def restore(self) -> None:
        """Everything that the hooks at the start of a run might have disturbed."""
        recorder, saved = self._recorder, self._saved
        recorder.sampler_epoch = saved["sampler_epoch"]
        recorder.epoch_progress = saved["epoch_progress"]
        if self.inside_epoch:
            self._repeat_epoch_settings()
        with self._datamodule_kept():
            self._restore_validation_loaders()
            self._restore_training_loaders()
        self._restore_averaging()
        self._restore_rates()
        for name in logged.restore(self._trainer, saved["logged"], saved["metrics"], recorder.inherited):
            self.inexact.append(f"the metric {name!r} has changed, so it starts afresh")
        for name in forgotten(saved["train"]):
            self.inexact.append(f"{name} was too long to save, or not plain data, so the samples may differ")
        if self._trainer._val_check_time_interval is not None:
            self.inexact.append("validation runs by the clock, and so after other batches")
        if self._obstacle is None:
            recorder.unspent = set(saved["unspent"])
            before, now = saved["accumulation"], self._trainer.accumulate_grad_batches
            if recorder.unspent and before != now:
                self.inexact.append(
                    f"accumulate_grad_batches went from {before} to {now} inside a sum of gradients, so the next step "
                    "weighs its batches differently"
                )
        else:
            self._trainer.lightning_module.zero_grad()
            self.inexact.append(
                f"{self._obstacle}, so the data and the random numbers continue from a corresponding place, and some "
                "samples of this epoch may be repeated or missed"
            )
        if "random" in saved:
            recorder.restore_random_states(saved["random"])

    def end_run(self) -> None:
        """After `restore`, for a run that has only `on_train_end` left."""
        self._recorder.frozen = self._saved
        if at_end := self._saved.get("at_end"):
            logged.restore(self._trainer, at_end["logged"], {}, self._recorder.inherited)
            if "random" in self._saved:
                self._recorder.restore_random_states(at_end["random"])
        if self.inside_epoch:
            self._loop.epoch_progress.increment_processed()
            self._loop.epoch_progress.increment_completed()

    @contextlib.contextmanager
    def _datamodule_kept(self) -> Iterator[None]:
        """Batches that are read again must not count twice in its state."""
        datamodule = self._trainer.datamodule
        before = copy.deepcopy(datamodule.state_dict()) if datamodule is not None else None
        yield
        if not before or repr(after := datamodule.state_dict()) == repr(before):
            return
        if not any(position.stateful for position in self._recorder.train.positions):
            datamodule.load_state_dict(before)
            return
        # Its state may include the loader's, and loading that again would disturb the pass that has begun.
        for key, value in before.items():
            if isinstance(value, (int, float)) and after.get(key) != value:
                self.inexact.append(f"reading the last batch again changed {key!r} in the DataModule's state")

    def _restore_averaging(self) -> None:
        for name, callback in hooks.named_callbacks(self._trainer).items():
            if isinstance(callback, StochasticWeightAveraging):
                due = self.phase is Phase.EPOCH or (self.phase is Phase.EPOCH_START and name in (self.pending or ()))
                swa.catch_up(callback, self._trainer, self._trainer.current_epoch - due)

    def _repeat_epoch_settings(self) -> None:
        """These callbacks set at the start of an epoch what no checkpoint holds, and doing so twice is harmless."""
        for callback in hooks.named_callbacks(self._trainer).values():
            if isinstance(callback, (GradientAccumulationScheduler, ProgressBar)):
                callback.on_train_epoch_start(self._trainer, self._trainer.lightning_module)

    def _restore_rates(self) -> None:
        rates = self._saved.get("rates", {"schedulers": [], "groups": []})
        for config, state in zip(self._trainer.lr_scheduler_configs, rates["schedulers"], strict=False):
            config.scheduler.load_state_dict(state)
        for optimizer, groups in zip(self._trainer.optimizers, rates["groups"], strict=False):
            for group, options in zip(optimizer.param_groups, groups, strict=False):
                group.update(options)

    def _restore_validation_loaders(self) -> None:
        trainer, saved, feed = self._trainer, self._saved["validation"], self._recorder.validation
        loop, loaded_in = self._loop.epoch_loop.val_loop, self._saved["validation_loaded_in"]
        if not saved["shape"] or not trainer.enable_validation:
            return
        trainer.validating = True
        if trainer.reload_dataloaders_every_n_epochs and 0 <= loaded_in < trainer.current_epoch:
            loop._combined_loader = None
            with swapped(self._loop.epoch_progress.current, completed=loaded_in):
                loop.setup_data()
        elif loop._combined_loader is None:
            loop.setup_data()
        trainer.training = True
        loop._last_val_dl_reload_epoch = loaded_in
        feed.attach(loop._combined_loader)
        if self._obstacle is None and feed.shape() == saved["shape"]:
            feed.follow(saved)

    def _restore_training_loaders(self) -> None:
        feed, saved, fetcher = self._recorder.train, self._saved["train"], self._loop._data_fetcher
        progress = self._loop.epoch_loop.batch_progress
        for position in feed.positions:
            _set_sampler_epoch(position.loader, self._saved["sampler_epoch"])
        if any(position.unordered for position in feed.positions):
            self.inexact.append("a DataLoader has in_order=False, so its order depends on timing")
        reads_ahead = feed.snapshot(fetcher)["reads_ahead"]
        starts_pass = self.phase is Phase.EPOCH or (self.phase is Phase.EPOCH_START and self._trainer.current_epoch > 0)
        over = starts_pass or self.phase is Phase.EPOCH_END or progress.is_last_batch
        if self._obstacle is None and (feed.shape(), reads_ahead) != (saved["shape"], saved["reads_ahead"]):
            if over and not self._needs_batch() and feed.follow_others(saved):
                return
            self._obstacle = (
                f"the training loaders were {_described(saved['shape'])} and are {_described(feed.shape())}"
            )
        stateful = any(position.stateful for position in feed.positions)
        if self._obstacle is not None:
            if stateful or not over:
                self._seek_roughly(over)
            else:
                feed.wake()
        elif over and not stateful and not self._needs_batch():
            feed.follow(saved)
        else:
            self._batch, same = feed.seek(saved, fetcher)
            if not same:
                self.inexact.append(
                    "the last batch came out differently when read again, so the data has changed, or the loader has "
                    "state that a checkpoint cannot reach (give it `state_dict` and `load_state_dict`)"
                )
            if not same and stateful:
                self._seek_roughly(over)
            elif over:
                feed.settle(saved)
        if self.inside_epoch and progress.current.ready >= self._trainer.num_training_batches:
            progress.is_last_batch = True

    def _needs_batch(self) -> bool:
        return self.phase in (Phase.SCHEDULERS, Phase.BATCH_END) and hooks.needs_batch(self._trainer, self.pending)

    def _seek_roughly(self, over: bool) -> None:
        trainer, progress = self._trainer, self._loop.epoch_loop.batch_progress
        done = progress.current.ready if self.inside_epoch else 0
        before, now = self._saved["batches_in_epoch"], trainer.num_training_batches
        if self._obstacle is not None and not over:
            if float("inf") not in (before, now):
                done = int(done * now // before)
            # The gradients of an unfinished sum are dropped, so its batches are read again.
            done -= done % trainer.accumulate_grad_batches
            progress.current.increment_by(done - progress.current.ready)
            if self.phase in _AFTER_A_STEP and not done:
                progress.current.reset()
                self.phase = Phase.BATCH
        self._recorder.train.seek_roughly(self._saved["train"], self._loop._data_fetcher, done)

    def start_epoch(self) -> None:
        with hooks.only_pending(self._trainer, Phase.EPOCH_START.value, self.pending):
            hooks.call_hook(self._trainer, Phase.EPOCH_START.value)
        self._loop.epoch_progress.increment_started()

    def finish_batch(self) -> bool:
        """Returns whether Lightning's `on_advance_end`, with its validation and plateau steps, is due."""
        trainer, loop = self._trainer, self._loop.epoch_loop
        connector = trainer._logger_connector
        # Anything else would make the next `self.log` start its sums afresh.
        connector._first_loop_iter = False if loop.batch_progress.current.ready else None
        if self.phase is Phase.SCHEDULERS:
            loop.batch_progress.increment_processed()
            loop.update_lr_schedulers("step", update_plateau_schedulers=False)
            if loop._num_ready_batches_reached():
                loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if self.phase in (Phase.SCHEDULERS, Phase.BATCH_END):
            self._end_batch()
        if self.phase is Phase.VALIDATION_END:
            self._end_validation()
        return self.phase in _AFTER_A_STEP

    def _end_batch(self) -> None:
        trainer, loop, batch = self._trainer, self._loop.epoch_loop, self._batch
        if batch is not None and self._needs_batch():
            batch = trainer.precision_plugin.convert_input(batch)
            batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
            batch = trainer.strategy.batch_to_device(batch, dataloader_idx=0)
            if "random" in self._saved:
                self._recorder.restore_random_states(self._saved["random"])
        outputs = move_data_to_device(self._saved.get("outputs", {}), trainer.strategy.root_device)
        trainer._logger_connector.on_batch_start(batch)
        with hooks.only_pending(trainer, Phase.BATCH_END.value, self.pending):
            hooks.call_hook(trainer, Phase.BATCH_END.value, outputs, batch, loop.batch_idx)
        trainer._logger_connector.on_batch_end()
        loop.batch_progress.increment_completed()

    def _end_validation(self) -> None:
        trainer, loop = self._trainer, self._loop.epoch_loop
        trainer.validating = True
        with torch.no_grad(), hooks.only_pending(trainer, Phase.VALIDATION_END.value, self.pending):
            loop.val_loop._on_evaluation_model_eval()
            loop.val_loop._on_evaluation_end()
            loop.val_loop._on_evaluation_model_train()
        trainer.training = True
        trainer._logger_connector._first_loop_iter = False
        loop._skip_next_val = True


def _described(shape: list[list[Any]]) -> str:
    return " and ".join(
        f"[{'no length' if length is None else f'{length} batches'}, {workers} workers{', stateful' * stateful}]"
        for length, stateful, workers in shape
    )
