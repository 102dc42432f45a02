"""Lets callbacks decide when Lightning validates, how often, and which checkpoint a fit starts from."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.states import TrainerFn

from lightning_wse.plugin._patching import swapped


def validating_when(trainer: "pl.Trainer", is_due: Callable[[], bool]) -> contextlib.AbstractContextManager[None]:
    """``is_due`` is asked after each optimizer step, in place of the Trainer's intervals."""
    loop = trainer.fit_loop

    def should_validate(_: Any) -> bool:
        stops = trainer.should_stop and loop._can_stop_early
        return trainer.enable_validation and (stops or (not loop._should_accumulate() and is_due()))

    return swapped(loop.epoch_loop, _should_check_val_fx=should_validate)


@contextlib.contextmanager
def around_validations(trainer: "pl.Trainer", wrapper: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """``wrapper`` is given a function that runs one whole validation, and returns its results."""
    loop = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == TrainerFn.FITTING else trainer.validate_loop
    with swapped(loop, run=lambda: wrapper(lambda: type(loop).run(loop))):
        yield


class FindsLast(ModelCheckpoint):
    """Saves nothing itself. Lightning asks only callbacks of this class for `ckpt_path="last"`."""

    def __init__(self, dirpath: Any) -> None:
        super().__init__(dirpath=dirpath, save_top_k=0)

    def _newest(self) -> str | None:
        raise NotImplementedError

    def _find_last_checkpoints(self, trainer: "pl.Trainer") -> set[str]:
        return set(filter(None, [self._newest()]))

    def state_dict(self) -> dict[str, Any]:
        return {}


def fall_back_on(path_for: Callable[["pl.Trainer"], str | None]) -> None:
    """A fit that has no checkpoint of its own resumes from the one that ``path_for`` names, if it names one.

    This changes Lightning's class, because the path is resolved before any hook of a callback.
    """
    parse = _CheckpointConnector._parse_ckpt_path

    @functools.wraps(parse)
    def parse_ckpt_path(self: _CheckpointConnector, state_fn: TrainerFn, ckpt_path: Any, **options: Any) -> Any:
        if state_fn != TrainerFn.FITTING:
            return parse(self, state_fn, ckpt_path, **options)
        if not any(isinstance(each, FindsLast) for each in self.trainer.checkpoint_callbacks):
            return parse(self, state_fn, ckpt_path, **options) or path_for(self.trainer)
        with warnings.catch_warnings():
            # That is how every such run starts, and Lightning's advice is for another callback.
            warnings.filterwarnings("ignore", ".* there is no last checkpoint available")
            return parse(self, state_fn, ckpt_path, **options) or path_for(self.trainer)

    _CheckpointConnector._parse_ckpt_path = parse_ckpt_path  # type: ignore[method-assign,assignment]
