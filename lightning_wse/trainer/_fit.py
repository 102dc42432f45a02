"""Model Zoo's hooks around training. To Lightning a fit is one epoch, which validates at the end of each segment."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_wse._lock import holding
from lightning_wse.callbacks._base import Outputs
from lightning_wse.callbacks._loops import TrainingLoop
from lightning_wse.plugin._lightning import steering
from lightning_wse.trainer._data import Feed, TrainingData, opened
from lightning_wse.trainer._state import Bookmark
from lightning_wse.trainer._steps import Batch
from lightning_wse.trainer._validation import Batches, Validation

if TYPE_CHECKING:
    from lightning_wse.trainer._trainer import Trainer


class Fit:
    """One call of `fit`.

    Args:
        load: Loads whatever the fit starts from.
        identity: The phase of a recipe that this is. Its checkpoints carry the name, so that a rerun finds them.
        must_save: Whether it ends with a checkpoint even if `checkpoint.steps` asks for none.
    """

    def __init__(
        self,
        trainer: "Trainer",
        train: Any,
        validation: list[Any],
        load: Callable[[], None],
        identity: str | None = None,
        must_save: bool = False,
    ) -> None:
        assert isinstance(trainer.loop, TrainingLoop)
        self._trainer, self._loop = trainer, trainer.loop
        self._train, self._validation = train, validation
        self._load = load
        self._identity = identity
        self._must_save = must_save or bool(trainer.checkpoint.steps)
        self._scope, self._segment = contextlib.ExitStack(), contextlib.ExitStack()
        self._data: TrainingData | None = None
        self._first_step = self._total = self._segment_steps = 0
        self._batch_idx: int | None = None  # None between two segments.
        self._saved_start = False
        # From the first batch of a step until its update: the step, and where it began.
        self._step_began: tuple[int, Bookmark] | None = None

    @property
    def steps_done(self) -> int:
        return self._trainer.global_step - self._first_step

    @property
    def is_at_start(self) -> bool:
        return self.steps_done == 0 and not self._saved_start

    @property
    def is_over(self) -> bool:
        return self.steps_done >= self._total

    @property
    def _validates(self) -> bool:
        return bool(self._loop.eval_frequency and (self._validation or self._trainer.validation_callbacks))

    @property
    def _ends_segment(self) -> bool:
        return self.is_over or self.steps_done % self._segment_steps == 0

    def start(self, lightning: pl.Trainer) -> None:
        trainer, loop = self._trainer, self._loop
        if lightning.is_global_zero:
            self._scope.enter_context(holding(trainer.model_dir))
        self._scope.enter_context(trainer.on_exception("fit"))
        self._data = data = TrainingData(self._train, lightning.strategy.root_device)
        self._scope.callback(data.close)
        for loader in self._validation:
            opened(loader)
        trainer.call("on_enter_fit", self._scope, self._train, self._validation, loop)
        self._load()
        bookmark = trainer._bookmark
        self._saved_start = bookmark.fit is not None
        self._first_step = bookmark.fit["first_step"] if bookmark.fit else trainer.global_step
        loop.total_steps = self._total = loop._steps(self._first_step, data.length)
        self._segment_steps = loop._steps_in_segment(self._total) if self._validates else self._total
        if bookmark.data is not None and not data.seek(bookmark.data, bookmark.place or {}, bookmark.source):
            trainer.logger.info("The training data is new, so it starts at its beginning.")
        trainer._live_bookmark = self._bookmark
        self._scope.callback(self._leave_bookmark)
        trainer.grad_accum._batches, trainer.grad_accum.grad_accum_steps = 0, loop.grad_accum_steps
        trainer.model.train()
        trainer.call("on_fit_start", self._train, self._validation, loop)
        if bookmark.place is not None:
            data.restore_random(bookmark.place)
        steering.set_global_step(lightning, trainer.global_step)
        lightning.fit_loop.max_epochs, lightning.log_every_n_steps = 1, 1  # type: ignore[attr-defined]
        lightning.limit_train_batches = 0 if self.is_over else 1.0
        lightning.limit_val_batches = 1.0 if self._validates else 0
        # A step's checkpoint comes before its validation, so a restart from there still owes that.
        lightning.num_sanity_val_steps = sys.maxsize if self.steps_done and self._ends_segment else 0

    def _bookmark(self) -> Bookmark:
        if self._step_began is not None and self._step_began[0] == self._trainer.global_step:
            return self._step_began[1]
        assert self._data is not None
        fit = {"identity": self._identity, "first_step": self._first_step}
        return Bookmark(self._data.state(), self._data.place(), fit, self._data.source)

    def _leave_bookmark(self) -> None:
        last = self._bookmark()
        self._trainer._live_bookmark, self._trainer._batch = None, None
        self._trainer._bookmark = dataclasses.replace(last, fit=None)
        self._trainer._passed_over = self._trainer._newest()

    def feed(self) -> Feed:
        length = (self._total - self.steps_done) * self._loop.grad_accum_steps
        return Feed(self._batches, length)

    def _batches(self) -> Iterator[Any]:
        assert self._data is not None
        while True:
            if self._batch_idx is None:
                self._start_segment()
            if self._trainer.should_run_optimizer_step:
                self._step_began = self._trainer.global_step, self._bookmark()
            yield self._data.take()

    def _start_segment(self) -> None:
        trainer, loop_idx = self._trainer, self.steps_done // self._segment_steps
        self._loop_idx, self._batch_idx = loop_idx, 0
        self._segment.enter_context(trainer.on_exception("train"))
        self._segment.enter_context(trainer._folders.executing(mode="train", global_step=trainer.global_step))
        trainer.call("on_enter_train", self._segment, self._train, self._loop, loop_idx)
        trainer.call("on_train_start", trainer.model, self._train, self._loop, loop_idx)

    def end_segment(self) -> None:
        if self._batch_idx is not None:
            self._batch_idx = None
            self._trainer.call("on_train_end", self._trainer.model, self._loop, self._loop_idx)
            self._segment.close()

    def start_batch(self, batch: Any) -> None:
        trainer, step = self._trainer, self.steps_done + 1
        trainer.grad_accum._batches += 1
        updates, last = trainer.should_run_optimizer_step, step == self._total
        earlier = trainer._batch
        trainer._batch = Batch(
            first=self._batch_idx == 0,
            final=updates and (last or step % self._segment_steps == 0),
            logs=updates and (last or trainer.logging._logs(step)),
            step=trainer.global_step + 1,
            loss=earlier.loss if earlier else None,
            means=earlier.means if earlier else {},
        )
        trainer.call("on_train_batch_start", trainer.model, batch, self._batch_idx)

    def end_batch(self, lightning: pl.Trainer, outputs: Outputs, batch: Any) -> None:
        trainer, current = self._trainer, self._trainer._batch
        assert current is not None
        assert self._batch_idx is not None
        if (loss := trainer._loss_of_all_ranks(outputs)) is not None:
            current.loss = loss / self._loop.grad_accum_steps + (0 if current.loss is None else current.loss)
        trainer.call("on_train_batch_end", trainer.model, outputs, batch, self._batch_idx)
        self._batch_idx += 1
        if trainer.should_run_optimizer_step:
            trainer._batch = None
        if current.final:
            self.end_segment()
        steering.validate_after_this_batch(lightning, current.final)

    def validation(self) -> tuple[Validation, Batches]:
        self.end_segment()
        validation = Validation(self._trainer, None)

        def batches() -> Batches:
            # Training draws the same numbers whether or not a restart comes between a checkpoint and this.
            with isolate_rng():
                loop_idx = (self.steps_done - 1) // self._segment_steps
                yield from validation.of_all(self._validation, [None], loop_idx, self.is_over)

        return validation, batches()

    def save_end(self) -> None:
        if self._must_save:
            self._save_unless_saved()

    def _save_unless_saved(self) -> None:
        trainer = self._trainer
        if self.steps_done and (trainer._file is None or trainer._file[1] != trainer.global_step):
            trainer.save_checkpoint()

    def save_for_restart(self) -> None:
        if self._trainer._live_bookmark is not None:
            self._save_unless_saved()
            self._trainer.logger.warning(f"SIGTERM: stopped at step {self._trainer.global_step}. Run again to go on.")

    def end(self) -> None:
        self._trainer.call("on_fit_end", self._loop)
        self._scope.close()

    def fail(self, error: BaseException) -> None:
        """Lets each open scope see the error, from the inside out."""
        self._scope.push(self._segment)
        self._scope.__exit__(type(error), error, error.__traceback__)
