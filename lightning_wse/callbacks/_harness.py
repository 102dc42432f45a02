"""What the evaluation harnesses share: their schedule, and a run that leaves training as it was."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch import strategies
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng
from torch.nn import Module

from lightning_wse._atomic import atomic_write
from lightning_wse._checks import check_counts
from lightning_wse.callbacks._base import ValidationCallback
from lightning_wse.callbacks._flags import Flags
from lightning_wse.callbacks._plain_view import PlainView
from lightning_wse.callbacks._stepping import falls_on
from lightning_wse.callbacks._view import TrainerView
from lightning_wse.callbacks._weight_ema import averaged
from lightning_wse.evals import _ranks, _subject
from lightning_wse.evals._runner import Runner
from lightning_wse.evals._tokens import Tokens
from lightning_wse.plugin._lightning.monitors import MONITORS, judging_only
from lightning_wse.plugin._patching import evaluating, swapped
from lightning_wse.plugin._strategy import engine_of

_RESIDENT_BUDGET = 2**28
_SHARDING = (strategies.FSDPStrategy, strategies.ModelParallelStrategy)


class Harness(ValidationCallback):
    _scope: str
    # EvaluationSchedule sets it.
    _counts_from_zero = False

    def __init__(
        self,
        *,
        tokenizer: Any = None,
        pretrained_model_name_or_path: str | None = None,
        tokenizer_file_path: str | None = None,
        eos_id: int | None = None,
        model: str | Module | None = None,
        max_sequence_length: int | None = None,
        batch_size: int | None = None,
        every_n_vals: int = 1,
        every_n_steps: int | None = None,
        name_scope: str | None = None,
        flags: dict[str, Any] | None = None,
        data_dir: str | None = None,
        keep_data_dir: bool = False,
        bos_token: str | int | None = None,
        num_workers: int | None = None,
        shuffle: bool | None = None,
        drop_last: bool | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool | None = None,
    ) -> None:
        """The arguments of both harnesses.

        Args:
            tokenizer: A Hugging Face name, folder or tokenizer, or "bytes". By default that of the pretrained model.
            pretrained_model_name_or_path: Model Zoo's name for `tokenizer`.
            tokenizer_file_path: A `tokenizer.json`, in its place.
            eos_id: By default the tokenizer's.
            model: The language model or its dotted path, where the module holds several.
            max_sequence_length: By default the model's.
            batch_size: Sequences in a pass. By default as many as the budget allows.
            every_n_vals: Runs after every so many validations, and after the last.
            every_n_steps: Runs after every so many optimizer steps instead, and after the last.
            name_scope: The prefix of the tags, and the folder of the files.
            flags: Has no effect here.
            data_dir: Has no effect here, since requests stay in memory.
            keep_data_dir: Has no effect here.
            bos_token: Has no effect here.
            num_workers: Has no effect here.
            shuffle: Has no effect here.
            drop_last: Has no effect here.
            prefetch_factor: Has no effect here.
            persistent_workers: Has no effect here.
        """
        check_counts(1, every_n_vals=every_n_vals, every_n_steps=every_n_steps, batch_size=batch_size)
        check_counts(0, eos_id=eos_id)
        if not isinstance(model, str | Module | None) or not isinstance(name_scope, str | None):
            raise ValueError("model must be a module or its dotted path, and name_scope must be text.")
        check_counts(2, max_sequence_length=max_sequence_length)
        if every_n_steps and every_n_vals != 1:
            raise ValueError("every_n_vals and every_n_steps are two schedules. Give one.")
        if sum(each is not None for each in (tokenizer, pretrained_model_name_or_path, tokenizer_file_path)) > 1:
            raise ValueError("Give one of tokenizer, pretrained_model_name_or_path and tokenizer_file_path.")
        self._tokenizer = (tokenizer, tokenizer_file_path, eos_id)
        if pretrained_model_name_or_path:  # As in Model Zoo, this form has its own EOS.
            self._tokenizer = (pretrained_model_name_or_path, None, None)
        self._model, self._max_length, self._batch_size = model, max_sequence_length, batch_size
        self.every_n_vals, self.every_n_steps, self.name_scope = every_n_vals, every_n_steps, name_scope
        idle = {"data_dir": data_dir, "keep_data_dir": keep_data_dir, "bos_token": bos_token}
        idle |= {"num_workers": num_workers, "shuffle": shuffle, "drop_last": drop_last}
        idle |= {"prefetch_factor": prefetch_factor, "persistent_workers": persistent_workers}
        idle["eos_id"] = pretrained_model_name_or_path and eos_id is not None
        self._idle = [*Flags(flags).flags, *(name for name, value in idle.items() if value)]
        self._runner: Runner | None = None
        self._last_step: int | None = None
        self._loaded_step: int | None = None

    def notices(self) -> list[str]:
        return [f"{type(self).__name__} {name}" for name in self._idle]

    def _load(self, runner: Runner) -> None:
        raise NotImplementedError

    def _evaluate(self, runner: Runner, folder: Path, step: int) -> tuple[dict[str, float], dict[Path, Any]]:
        """The scores, and the files to write."""
        raise NotImplementedError

    def on_enter_fit(self, trainer: TrainerView, stack: Any, *_: Any) -> None:
        self._last_step = None
        self._prepare(trainer)
        stack.callback(self._release)
        # The monitors must come after the scores that they read.
        lightning: Any = trainer._lightning
        lightning.callbacks = sorted(lightning.callbacks, key=lambda each: isinstance(each, MONITORS))
        for each in lightning.callbacks:
            if isinstance(each, MONITORS) and (each.monitor or "").startswith(f"{self._scope_in(trainer)}/"):
                stack.enter_context(judging_only(each, lambda: self._last_step == trainer.global_step))
            if isinstance(each, pl.callbacks.WeightAveraging):
                rank_zero_warn(f"{type(self).__name__} scores the trained weights, and not their average.")

    def on_before_load_checkpoint(self, trainer: TrainerView, ckpt_path: str | None) -> None:
        self._loaded_step = None

    def on_load_checkpoint(self, trainer: TrainerView, state_dict: dict) -> None:
        """Lightning's `validate` does not take the checkpoint's step."""
        if isinstance(trainer, PlainView) and trainer.lightning.state.fn != "fit":
            self._loaded_step = state_dict.get("global_step")

    def _scope_in(self, trainer: TrainerView) -> str:
        return self.name_scope or f"{self._scope}_{trainer.get_callbacks(type(self)).index(self)}"

    def on_enter_validate_all(self, trainer: TrainerView, stack: Any, *_: Any) -> None:
        if self._runner is None:
            self._prepare(trainer)
            stack.callback(self._release)

    def _release(self) -> None:
        """A callback must not keep a model alive."""
        self._runner = None

    def _prepare(self, trainer: TrainerView) -> None:
        def work() -> None:
            try:
                self._runner = self._runner_for(trainer)
                self._load(self._runner)
            except ValueError as error:
                self._runner, error.args = None, (f"{type(self).__name__}: {error}",)
                raise

        with isolate_rng():
            _ranks.together(work)

    def _runner_for(self, trainer: TrainerView) -> Runner:
        assert trainer._lightning is not None
        strategy = trainer._lightning.strategy
        is_sharded = isinstance(strategy, _SHARDING) or getattr(strategy, "zero_stage_3", False)
        subject = _subject.find(trainer.model, self._model, is_sharded)
        length = self._max_length or subject.max_length or 2048
        if length > (subject.max_length or length):
            raise ValueError(f"max_sequence_length is {length}, and the model has {subject.max_length} positions.")
        engine = engine_of(strategy)

        @contextlib.contextmanager
        def computing() -> Iterator[None]:
            with contextlib.ExitStack() as stack:
                stack.enter_context(torch.no_grad())
                if engine is not None:
                    engine.refresh()
                    stack.enter_context(engine.computing())
                if (own := getattr(trainer, "precision", None)) is None:
                    stack.enter_context(strategy.precision_plugin.forward_context())
                else:
                    stack.enter_context(own.autocast_context_manager())
                    stack.enter_context(own._products(trainer))
                yield

        tokens, budget = Tokens(subject, *self._tokenizer), engine.budget if engine else _RESIDENT_BUDGET
        return Runner(subject, tokens, length, self._batch_size, strategy.root_device, budget, computing, is_sharded)

    def on_train_batch_end(self, trainer: TrainerView, model: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        every, step = self.every_n_steps, trainer.global_step
        is_due = falls_on(step, every) if self._counts_from_zero else every and step % every == 0
        # Now, and not when the fit ends, so that the monitors see the last scores.
        is_last = isinstance(trainer, PlainView) and trainer.is_final_iteration
        if trainer.should_run_optimizer_step and (is_due or is_last):
            self._run(trainer)

    def on_fit_end(self, trainer: TrainerView, loop: Any) -> None:
        """A fit that never validates still ends with its scores."""
        if self.every_n_steps and self._last_step != trainer.global_step:
            self._run(trainer)

    def run_validation(self, trainer: TrainerView, loop_idx: int | None, is_last: bool) -> None:
        is_due = not self.every_n_steps and loop_idx is not None and (loop_idx + 1) % self.every_n_vals == 0
        if loop_idx is None or ((is_due or is_last) and self._last_step != trainer.global_step):
            self._run(trainer)

    def _run(self, trainer: TrainerView) -> None:
        runner, step = self._runner, self._loaded_step or trainer.global_step
        assert runner is not None
        scope = self._scope_in(trainer)
        folder, scores = Path(_logged_in(trainer), scope), {}

        def work() -> None:
            found, files = self._evaluate(runner, folder, step)
            scores.update(found)
            for path, content in files.items() if trainer._is_global_zero else ():
                _save(path, content)

        def work_on_shards() -> None:
            from lightning_wse.evals._sharded import within_forward

            lightning: Any = trainer._lightning
            within_forward(lightning.strategy.model, runner.subject.model, work)

        with isolate_rng(), averaged(trainer._lightning), evaluating(trainer.model):
            _ranks.together(work_on_shards if runner.is_sharded else work)
        # Outside a batch, every step logs.
        with (
            swapped(trainer, **{"batch" if isinstance(trainer, PlainView) else "_batch": None}),
            trainer.name_scope(scope),
        ):
            trainer.log_metrics(**scores)
        self._last_step = step
        if scores and trainer._is_global_zero:
            trainer.logger.info(
                f"Step {step}: " + ", ".join(f"{scope}/{key} {each:.4g}" for key, each in scores.items())
            )


def _logged_in(trainer: TrainerView) -> Path:
    """Lightning's `log_dir` is an exchange among the ranks, so all must ask."""
    return Path(trainer.lightning.log_dir or ".") if isinstance(trainer, PlainView) else trainer.summary_dir


def _save(path: Path, content: Any) -> None:
    """An earlier file of that step is kept: it may be of another checkpoint."""
    stem, number = path.stem, 0
    while os.path.lexists(path):
        path = path.with_stem(f"{stem}-{(number := number + 1)}")
    with atomic_write(path) as file:
        file.write(
            json.dumps(
                content, indent=1, default=lambda each: each.item() if hasattr(each, "item") else str(each)
            ).encode()
        )
