"""Turns the calls of a plain Lightning Trainer into Model Zoo's hooks."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn

from lightning_wse.callbacks import _bridge_checkpoints as checkpoints
from lightning_wse.callbacks import _globals, _view
from lightning_wse.callbacks._base import COLLIDING, Callback
from lightning_wse.callbacks._bridge_checks import check_hooks, overrides, splits_batches
from lightning_wse.callbacks._bridge_parts import Parts
from lightning_wse.callbacks._bridge_steps import Steps
from lightning_wse.callbacks._bridge_validation import Validation
from lightning_wse.callbacks._notices import idle_settings, notice_of
from lightning_wse.callbacks._outputs import as_outputs
from lightning_wse.callbacks._plain_view import Batch, PlainView, Turn, loss_in
from lightning_wse.loggers._base import watchers
from lightning_wse.plugin._lightning import progress
from lightning_wse.plugin._lightning.parts import training_through
from lightning_wse.plugin._patching import swapped

_ATTRIBUTE = "_wse_bridge"
_OPEN_A_VALIDATION = ("on_enter_validate_all", "on_enter_validate", "on_validate_start")
# These reach each callback at its own place in Lightning's list. The first callback triggers the others for all.
_IN_TURN = {
    "on_train_batch_start",
    "on_train_batch_end",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_before_zero_grad",
    "on_validation_batch_start",
    "on_validation_batch_end",
}


def for_either_trainer(callback: Callback, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """``method`` of ``callback``, except that a call from Lightning goes through the bridge."""

    def hook(*args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], pl.Trainer):
            if not _has_own_view(args[0]):
                _bridge_of(args[0]).receive(callback, name, *args[2:])
            if name in COLLIDING:
                return None
        return method(*args, **kwargs)

    hook.__name__ = name
    if name == "on_validation_start" and not any(
        overrides(each, opening) for each in (callback, *_globals.registered.values()) for opening in _OPEN_A_VALIDATION
    ):
        # This tells WSEStrategy that the model stays as it is, so a signal need not wait for the validation to end.
        vars(hook)["__func__"] = getattr(method, "__func__", None)
    return hook


def _has_own_view(trainer: "pl.Trainer") -> bool:
    """Whether it runs inside `lightning_wse.Trainer`, which calls the hooks itself."""
    return any(not isinstance(view, PlainView) and view._lightning is trainer for view in _view.live)


def _bridge_of(trainer: "pl.Trainer") -> "Bridge":
    if _ATTRIBUTE not in vars(trainer):
        setattr(trainer, _ATTRIBUTE, Bridge(trainer))
    return getattr(trainer, _ATTRIBUTE)


def _join_for_loggers(trainer: "pl.Trainer") -> None:
    """A logger's hooks ride on a callback, so a Trainer that has none of ours is given an empty one."""
    if not _has_own_view(trainer) and not (bridge := _bridge_of(trainer)).view.listed:
        trainer.callbacks.insert(0, Callback())  # type: ignore[attr-defined]
        bridge.setup()
        bridge.enter()


watchers.append(_join_for_loggers)


class Bridge:
    """One for each Trainer. A method with the name of a Lightning hook takes that hook's later arguments."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self.view = PlainView(trainer)
        self._trainer = trainer
        self._steps = Steps(self.view)
        self._validation = Validation(self.view)
        self._patches, self._fit, self._train = ExitStack(), ExitStack(), ExitStack()
        # How far the current run has come: "setup", "entered", "fit", "started", "train" and "batch".
        self._reached: set[str] = set()
        self._prepared: Any = None

    def receive(self, callback: Callback, name: str, *args: Any) -> None:
        listed = self.view.listed
        owner = self._validation if name.startswith("on_validation") else self
        if not hasattr(owner, name) or (owner is self._validation and self._trainer.sanity_checking):
            return
        if name in _IN_TURN:
            getattr(owner, name)(self.view.turn_of(callback), *args)
        elif listed and callback is listed[0]:
            getattr(owner, name)(*args)

    def _wrap(self, owner: object, **wrappers: Callable[..., Any]) -> None:
        wrapped = {name: functools.partial(wrapper, getattr(owner, name)) for name, wrapper in wrappers.items()}
        self._patches.enter_context(swapped(owner, **wrapped))

    def setup(self) -> None:
        view, steps = self.view, self._steps
        check_hooks(view)
        self._patches.close()
        self._reached = {"setup"}
        self._validation.reset()
        view.completed = 0
        self._wrap(
            self._trainer.strategy,
            setup=self._set_up_strategy,
            load_checkpoint=self._load,
            load_model_state_dict=functools.partial(checkpoints.restore, view),
            save_checkpoint=functools.partial(checkpoints.save, view),
            training_step=steps.step,
            validation_step=steps.step,
            backward=steps.backward,
            optimizer_step=steps.optimizer_step,
        )
        self._wrap(self._trainer.fit_loop.epoch_loop, update_lr_schedulers=steps.update_lr_schedulers)
        if splits_batches(view):
            parts = Parts(view)
            self._wrap(self._trainer.strategy, validation_step=parts.validation_step)
            self._patches.enter_context(training_through(self._trainer, parts.train))
        view.call("pre_setup")

    def _load(self, load: Callable[..., dict], *args: Any, **kwargs: Any) -> dict:
        self._prepare_model()
        self.enter()
        return checkpoints.read(self.view, load, *args, **kwargs)

    def _set_up_strategy(self, setup: Callable[..., None], trainer: "pl.Trainer") -> None:
        self._prepare_model()
        self.enter()
        setup(trainer)

    def _prepare_model(self) -> None:
        """After `configure_model`, and before a checkpoint or an optimizer meets the model."""
        if self._prepared is not self.view.model:
            self._prepared = self.view.model
            with self._trainer.strategy.tensor_init_context():
                for callback in self.view.get_callbacks(Callback):
                    callback._prepare_model(self.view.model)

    def enter(self) -> None:
        view, trainer = self.view, self._trainer
        if "entered" in self._reached:
            return
        self._reached.add("entered")
        view.call("setup")
        _announce(view)
        if trainer.state.fn == "fit":
            self._reached.add("fit")
            view.call("on_enter_fit", self._fit, *progress.given_loaders(trainer), view.loop)
        if trainer.ckpt_path is None and not trainer.strategy.restore_checkpoint_after_setup:
            view.call("on_before_load_checkpoint", None)

    def _start_fit(self) -> None:
        """Later than Lightning's hook of that name, which has neither the loaders nor a restored step count."""
        trainer = self._trainer
        if "started" not in self._reached:
            self._reached.add("started")
            self.view.call("on_fit_start", trainer.train_dataloader, trainer.val_dataloaders, self.view.loop)

    def on_train_start(self) -> None:
        view, loader = self.view, self._trainer.train_dataloader
        view.completed, view.losses = 0, []
        self._start_fit()
        self._reached.add("train")
        view.call("on_enter_train", self._train, loader, view.loop, 0)
        view.call("on_train_start", view.model, loader, view.loop, 0)

    def _begin_batch(self, index: int, *, stepped: bool) -> Batch:
        trainer, steps = self._trainer, not progress.accumulating(self._trainer)
        final = steps and self.view.ends_fit(trainer.global_step + (not stepped))
        self.view.batch = Batch(True, index, first="batch" not in self._reached, final=final, steps=steps)
        self._reached.add("batch")
        return self.view.batch

    def on_train_batch_start(self, turn: Turn, batch: Any, index: int) -> None:
        if turn.first:
            self._begin_batch(index, stepped=False)
        turn.call("on_train_batch_start", batch, index)

    def on_before_zero_grad(self, turn: Turn, optimizer: Any) -> None:
        self._steps.zeroed = optimizer
        turn.call("on_before_optimizer_zero_grad", optimizer)

    def on_after_backward(self, turn: Turn) -> None:
        if self.view.batch is not None:
            turn.call("on_after_backward", self.view.batch.outputs)

    def on_before_optimizer_step(self, turn: Turn, optimizer: Any) -> None:
        turn.call("on_before_optimizer_step", optimizer)

    def on_train_batch_end(self, turn: Turn, result: Any, batch: Any, index: int) -> None:
        view, current = self.view, self.view.batch
        resumed = current is None
        current = current or self._begin_batch(index, stepped=True)
        if current.outputs is None:
            current.outputs = as_outputs(result)
            if "loss" in current.outputs:
                # Lightning has divided it.
                current.outputs["loss"] = current.outputs["loss"] * self._trainer.accumulate_grad_batches
        if turn.first or resumed:
            self._steps.after_zero_grad()
            view.losses += loss_in(current.outputs)
            view.completed = progress.logger_step(self._trainer) + current.steps
            current.loss, current.final = None, current.final or (current.steps and self._trainer.should_stop)
        turn.call("on_train_batch_end", current.outputs, batch, index)
        if turn.last:
            view.batch, view.losses = None, [] if current.steps else view.losses

    def on_train_end(self) -> None:
        view = self.view
        view.batch = None
        view.call("on_train_end", view.model, view.loop, 0)
        self._reached.discard("train")
        self._train.close()
        self._validation.finish_fit()

    def on_fit_end(self) -> None:
        self._start_fit()
        self.view.call("on_fit_end", self.view.loop)
        self._reached.discard("fit")
        self._fit.close()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A save outside a run gets its hooks too."""

        def save_once(*args: Any, **kwargs: Any) -> None:
            self._patches.close()
            checkpoints.save(self.view, *args, **kwargs)

        if not self._reached:
            self._patches.close()
            self._wrap(self._trainer.strategy, save_checkpoint=save_once)

    def on_exception(self, error: BaseException) -> None:
        validating = self._validation.running
        scopes = [("validate", stack, validating and index == 0) for index, stack in enumerate(self._validation.stacks)]
        scopes += [("train", self._train, "train" in self._reached and not validating)]
        scopes += [("fit", self._fit, "fit" in self._reached)]
        self.view.batch = None
        for scope, stack, tell in scopes:
            if tell and isinstance(error, Exception):
                _carefully(self.view.call, f"on_{scope}_exception", error)
            _carefully(stack.__exit__, type(error), error, error.__traceback__)
        _carefully(self.teardown)

    def teardown(self) -> None:
        was_set_up, self._reached = "setup" in self._reached, set()
        self.view.batch = self._steps.zeroed = None
        with self._patches, self._fit, self._train:
            pass
        if was_set_up:
            for callback in self.view.get_callbacks(Callback):
                callback.finalize()
            for logger in self.view.hooked_loggers:
                logger.finalize()


def _announce(view: PlainView) -> None:
    notices = idle_settings(view.get_callbacks(Callback))
    if notices and view._is_global_zero:
        view.logger.info(notice_of(notices))


def _carefully(work: Callable[..., Any], *args: Any) -> None:
    """A second error would hide the run's own, and keep Lightning from saving and cleaning up."""
    try:
        work(*args)
    except Exception as error:
        rank_zero_warn(f"While the run was failing, a callback failed too: {error!r}")
