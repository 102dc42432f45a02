"""Tells how far Lightning has come through the callbacks of one hook, and runs the rest in a later process."""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import lightning.pytorch as pl
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar, Timer
from lightning.pytorch.core.hooks import ModelHooks
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities import rank_zero_warn

from lightning_wse.plugin._patching import swapped

MODULE = "LightningModule"


class Call(NamedTuple):
    hook: str
    owner: object
    arguments: tuple[Any, ...]


def calls_in(frames: Iterable[FrameType]) -> Iterator[Call]:
    """The hooks that are running. Lightning keeps no record of which callback it has reached, except on the stack."""
    for frame in frames:
        if frame.f_code is call._call_callback_hooks.__code__:
            owner = "callback"
        elif frame.f_code is call._call_lightning_module_hook.__code__:
            owner = "pl_module"
        else:
            continue
        variables = frame.f_locals
        if owner in variables:
            yield Call(variables["hook_name"], variables[owner], variables["args"])


def named_callbacks(trainer: "pl.Trainer") -> dict[str, "pl.Callback"]:
    """By names that survive a restart in which other callbacks come or go."""
    counts: collections.Counter[str] = collections.Counter()
    named = {}
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        named[f"{callback.state_key}#{counts[callback.state_key]}"] = callback
        counts[callback.state_key] += 1
    return named


def _owners(trainer: "pl.Trainer", hook: str) -> dict[str, Any]:
    """In the order in which Lightning calls them."""
    callbacks = named_callbacks(trainer)
    monitors = (EarlyStopping, Checkpoint) if hook == "on_train_epoch_end" else ()
    late = {name: callback for name, callback in callbacks.items() if isinstance(callback, monitors)}
    early = {name: callback for name, callback in callbacks.items() if name not in late}
    return {**early, MODULE: trainer.lightning_module, **late}


def pending_after(trainer: "pl.Trainer", running: Call) -> list[str]:
    owners = _owners(trainer, running.hook)
    index = next((i for i, owner in enumerate(owners.values()) if owner is running.owner), -1)
    return list(owners)[index + 1 :]


def needs_batch(trainer: "pl.Trainer", pending: Collection[str] | None) -> bool:
    """Whether anything is left of `on_train_batch_end` that may read its batch."""
    idle = (pl.Callback.on_train_batch_end, pl.LightningModule.on_train_batch_end)
    return any(
        (pending is None or name in pending)
        and not isinstance(owner, (Checkpoint, ProgressBar))
        and getattr(owner.on_train_batch_end, "__func__", None) not in idle
        for name, owner in _owners(trainer, "on_train_batch_end").items()
    )


def prepares_for_validation(trainer: "pl.Trainer") -> bool:
    """Whether something may change the model for the length of a validation, as weight averaging does."""
    return any(
        getattr(getattr(owner, hook), "__func__", None) not in (getattr(pl.Callback, hook), getattr(ModelHooks, hook))
        for hook in ("on_validation_start", "on_validation_epoch_start")
        for owner in _owners(trainer, hook).values()
        if not isinstance(owner, (ProgressBar, Timer))
    )


@contextlib.contextmanager
def only_pending(trainer: "pl.Trainer", hook: str, pending: Collection[str] | None) -> Iterator[None]:
    """Mutes ``hook`` wherever it has already run. None means that it has run nowhere."""
    with contextlib.ExitStack() as stack:
        for name, owner in _owners(trainer, hook).items():
            # A progress bar would close a validation bar that this process never opened.
            unopened = isinstance(owner, ProgressBar) and hook == "on_validation_end"
            if unopened or (pending is not None and name not in pending):
                stack.enter_context(swapped(owner, **{hook: lambda *args, **kwargs: None}))
            elif not isinstance(owner, Checkpoint) and hook.endswith("_end"):
                stack.enter_context(swapped(owner, **{hook: functools.partial(_attempt, owner, getattr(owner, hook))}))
        yield


def _attempt(owner: object, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """A hook that ends something may read what its start left in memory. That must not make a checkpoint useless."""
    try:
        hook(*args, **kwargs)
    except Exception as error:
        lacks_state = isinstance(error, (AttributeError, LookupError, TypeError, ZeroDivisionError))
        if not lacks_state and "empty" not in str(error):
            raise
        rank_zero_warn(
            f"{type(owner).__name__}.{getattr(hook, '__name__', 'hook')} was still due when the checkpoint was saved, "
            f"but failed after the resume with {error!r}, so the run goes on without the rest of that call. If it "
            "reads what earlier hooks left in memory, keep that in `state_dict` or `on_save_checkpoint`."
        )


def call_hook(trainer: "pl.Trainer", hook: str, *args: Any) -> None:
    call._call_callback_hooks(trainer, hook, *args)
    call._call_lightning_module_hook(trainer, hook, *args)
