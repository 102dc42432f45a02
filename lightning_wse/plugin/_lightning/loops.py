"""Lightning's own loops, extended for the length of one `fit` to be recorded, resumed and stopped at safe points."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.loops import _EvaluationLoop, _FitLoop, _TrainingEpochLoop
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from lightning_wse.plugin._lightning import hooks
from lightning_wse.plugin._lightning.recorder import Phase, Recorder, stack
from lightning_wse.plugin._lightning.resumption import Resumption
from lightning_wse.plugin._patching import extended, swapped


@dataclasses.dataclass
class Fit:
    """What the loops share."""

    recorder: Recorder
    safe_point: Callable[[], None]
    # Tells the user what will not be exact. Every rank calls it.
    report: Callable[[list[str]], None]
    same_on_all_ranks: Callable[[Any], bool]
    # Called before `on_train_end` of a resumed run that has trained.
    finishing: Callable[[], None]
    # From the loading of the weights until Lightning loads its loops, which a Tuner in between can prevent.
    planned: Resumption | None = None
    # From then until it has been carried out.
    resumption: Resumption | None = None
    resumed: bool = False
    # Whether the checkpoint is one that only Lightning's own restart understands.
    foreign: bool = False
    # For an epoch that this process only has to end.
    ending: Resumption | None = None
    # Whether all ranks end epochs and validate at the same steps. If not, they meet only before a training batch.
    in_step: bool = False


@contextlib.contextmanager
def following(trainer: "pl.Trainer", fit: Fit) -> Iterator[None]:
    loop = trainer.fit_loop
    try:
        with (
            extended(loop, _Epochs, _fit=fit),
            extended(loop.epoch_loop, _Batches, _fit=fit),
            extended(loop.epoch_loop.val_loop, _Validation, _fit=fit),
        ):
            yield
    finally:
        fit.recorder.train.attach(None)
        fit.recorder.validation.attach(None)


def restoring_for_a_tuner() -> bool:
    """The Tuner goes back to a checkpoint of its own, and then resets the loops itself."""
    return any(frame.f_code is _CheckpointConnector.restore.__code__ for frame in stack())


def counters(loop_state: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in loop_state.items() if key.endswith(("progress", "epoch_loop.state_dict"))}


class _Epochs(_FitLoop):
    _fit: Fit

    def load_state_dict(self, state_dict: dict, prefix: str = "") -> None:
        super().load_state_dict(state_dict, prefix)
        fit = self._fit
        if fit.planned is not None and not restoring_for_a_tuner():
            planned, fit.planned = fit.planned, None
            # Someone who has changed Lightning's counters does not want the old place back. Every hook has now run.
            fit.foreign = planned.counters != counters(state_dict)
            if fit.foreign:
                return
            fit.resumption = planned
            # This skips the sanity check, which the run that never stopped does not repeat.
            self.epoch_loop.val_loop.restarting = True

    def setup_data(self) -> None:
        recorder, before = self._fit.recorder, self._data_fetcher
        origin = {"epoch": self.trainer.current_epoch, "random": recorder.globals.states()}
        super().setup_data()
        if self._data_fetcher is not before:
            recorder.loader_origin = origin

    def _load_combined_loader_states(self) -> None:
        # The one call between Lightning's making the loaders and its starting them.
        self._fit.recorder.train.attach(self._combined_loader)
        super()._load_combined_loader_states()

    @property
    def done(self) -> bool:
        resumption = self._fit.resumption
        stopping = self._steps_left == 0 or self.trainer.should_stop
        return not (resumption and resumption.owes_hooks and stopping) and super().done

    @property
    def skip(self) -> bool:
        resumption = self._fit.resumption
        return not (resumption and resumption.owes_end and self.max_batches) and super().skip

    @property
    def _steps_left(self) -> int | None:
        return None if self.max_steps == -1 else self.max_steps - self.trainer.global_step

    def run(self) -> None:
        fit = self._fit
        fit.resumed = fit.resumption is not None
        if fit.resumption is None:
            fit.recorder.forget()
            if fit.recorder.train.asleep:
                fit.recorder.train.asleep, fit.planned, self._combined_loader = False, None, None
        elif self._steps_left is None or self._steps_left > 0 or fit.resumption.owes_hooks or fit.resumption.owes_end:
            fit.resumption.restore_counters()
            fit.resumption.build_loaders()
        if fit.foreign:
            self._load_late_states()
        try:
            super().run()
        except BaseException as error:
            if fit.resumption is None:
                fit.recorder.freeze(error)
            raise
        if fit.resumption is None:
            fit.recorder.freeze(None)

    def _load_late_states(self) -> None:
        built = self._combined_loader is not None and self._combined_loader_states_to_load
        if self._data_fetcher is not None and built and self.restarting:
            # `estimated_stepping_batches` built the loaders before their states were read.
            self._load_combined_loader_states()
            iter(self._data_fetcher)

    def on_run_start(self) -> None:
        trainer = self.trainer
        rhythm = self.max_batches, trainer.enable_validation, getattr(trainer, "val_check_batch", None)
        countable = trainer.world_size == 1 or (self.max_batches != float("inf") and rhythm[2] is not None)
        self._fit.in_step = self._fit.same_on_all_ranks(rhythm) and countable
        if self._fit.foreign and self.is_resuming and self.epoch_loop.batch_progress.total.ready:
            self._report_foreign()
        super().on_run_start()

    def _report_foreign(self) -> None:
        note = (
            "it holds no random state for its loop counters (they were edited, or saved without WSEStrategy), so "
            "dropout and shuffling differ"
        )
        inside = self.restarting and not self.epoch_loop._num_ready_batches_reached()
        if inside and not all(position.stateful for position in self._fit.recorder.train.positions):
            note += ", and the rest of this epoch is read from the start of the loader"
        self._fit.report([note])

    def on_advance_start(self) -> None:
        fit, recorder = self._fit, self._fit.recorder
        resumption = fit.resumption
        if resumption is not None:
            resumption.restore()
            fit.report(resumption.inexact)
            if resumption.inside_epoch:
                return
            fit.resumption = None
        recorder.frozen = None
        recorder.inherited.start_epoch()
        if resumption is not None and resumption.phase is Phase.EPOCH_START:
            resumption.start_epoch()
        else:
            if resumption is not None:
                recorder.mark(Phase.EPOCH)
            self._start_epoch()
        recorder.epoch_progress = self.epoch_progress.state_dict()

    def _start_epoch(self) -> None:
        recorder = self._fit.recorder
        # As the hooks will find them.
        ready = self.epoch_progress.state_dict()
        for counters in ready.values():
            counters["ready"] = counters["started"] + 1
        recorder.epoch_progress, recorder.sampler_epoch = ready, ready["current"]["processed"]
        super().on_advance_start()

    def advance(self) -> None:
        fit = self._fit
        fit.ending = fit.resumption
        if fit.resumption is not None and fit.resumption.phase is Phase.EPOCH_END:
            fit.resumption = None
        else:
            super().advance()

    def on_advance_end(self) -> None:
        fit, recorder = self._fit, self._fit.recorder
        ending, fit.ending = fit.ending, None
        recorder.mark(Phase.EPOCH_END)
        with contextlib.ExitStack() as muted:
            if ending is not None:
                pending = ending.pending if ending.phase is Phase.EPOCH_END else None
                muted.enter_context(hooks.only_pending(self.trainer, Phase.EPOCH_END.value, pending))
            super().on_advance_end()
        recorder.epoch_progress = self.epoch_progress.state_dict()
        recorder.inherited.end_epoch()
        recorder.mark(Phase.EPOCH)
        if fit.in_step:
            fit.safe_point()

    def on_run_end(self) -> None:
        fit = self._fit
        if fit.resumption is not None:
            fit.resumption.restore()
            fit.resumption.end_run()
            fit.resumption = None
        elif fit.resumed:
            fit.finishing()
        super().on_run_end()


class _Batches(_TrainingEpochLoop):
    _fit: Fit

    def run(self, data_fetcher: Any) -> None:
        super().run(data_fetcher)
        if self.done and not self._num_ready_batches_reached():
            self._fit.recorder.cut()

    def reset(self) -> None:
        if self._fit.foreign and self.restarting:
            with warnings.catch_warnings():
                # The message about a foreign checkpoint has said this.
                warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch")
                super().reset()
        elif self._fit.resumption is None:
            super().reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        fit = self._fit
        resumption, fit.resumption = fit.resumption, None
        if resumption is None:
            super().on_run_start(data_fetcher)
            fit.recorder.mark(Phase.BATCH)
            return
        data_fetcher._start_profiler, data_fetcher._stop_profiler = self._on_before_fetch, self._on_after_fetch
        if resumption.finish_batch():
            self.on_advance_end(data_fetcher)
        else:
            fit.recorder.mark(Phase.BATCH)

    def _broadcast_sigterm_tensor(self) -> None:
        """Lightning's own hears only rank 0, and saves nothing. The safe point before each batch replaces it."""

    def advance(self, data_fetcher: Any) -> None:
        self._fit.safe_point()
        self._fit.ending = self._fit.recorder.frozen = None
        super().advance(data_fetcher)

    def on_advance_end(self, data_fetcher: Any) -> None:
        recorder, trainer = self._fit.recorder, self.trainer
        validates = not self._skip_next_val and self._should_check_val_fx(data_fetcher)
        if validates:
            recorder.inherited.validated = True
            recorder.mark(Phase.VALIDATION, with_metrics=True)
            with swapped(trainer, should_stop=False):
                if not self._should_check_val_fx(data_fetcher):
                    # Lightning validates only because the run is stopping.
                    recorder.cut()
        super().on_advance_end(data_fetcher)
        recorder.mark(Phase.BATCH)


class _Validation(_EvaluationLoop):
    _fit: Fit
    _may_stop = False

    def reset(self) -> None:
        self._fit.recorder.validation.attach(self._combined_loader)
        super().reset()
        # Ranks can agree to stop between two batches only if they all have the same batches.
        countable = self.trainer.world_size == 1 or float("inf") not in self.max_batches
        together = self._fit.in_step or self.trainer.world_size == 1
        same = together and self._fit.same_on_all_ranks(self.max_batches)
        self._may_stop = same and countable and not hooks.prepares_for_validation(self.trainer)

    def _evaluation_step(self, *args: Any, **kwargs: Any) -> None:
        if self._may_stop:
            self._fit.safe_point()
        super()._evaluation_step(*args, **kwargs)
