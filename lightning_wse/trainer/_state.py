"""Saves a Trainer as a Model Zoo checkpoint, and loads it again."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist

from lightning_wse._checks import wrong_version
from lightning_wse.callbacks import Callback, LoadCheckpointStates
from lightning_wse.callbacks._checkpoint import Checkpoint
from lightning_wse.models._description import add_entry, inherit_origin, read_entry
from lightning_wse.models._dpo import as_weights_of
from lightning_wse.models._drift import warn_of_drift
from lightning_wse.plugin import _checkpoint_mdl
from lightning_wse.plugin._checkpoint_reader import CheckpointError
from lightning_wse.streaming._engine import Engine
from lightning_wse.streaming._store import Store
from lightning_wse.trainer import _entries
from lightning_wse.trainer._data import Place
from lightning_wse.trainer._steps import Steps

KEY = "wse_trainer"
VERSION = 1
State = dict[str, Any]


@dataclasses.dataclass
class Bookmark:
    """Where training stands, apart from the tensors. The next fit goes on from it."""

    data: Any = None
    # This rank's random state and place in an ordinary loader.
    place: Place | None = None
    # The fit that was running: its phase's identity, if it had one, and its first step.
    fit: Mapping[str, Any] | None = None
    # What was being read, if that was in this process.
    source: Any = None


class Saving(Steps):
    _checkpoint: Checkpoint
    _lightning_callbacks: list[pl.Callback]
    _follows_a_phase = False

    def __init__(self) -> None:
        super().__init__()
        self._engine: Engine | None = None
        self._bookmark = Bookmark()
        # A running fit's own, which is newer.
        self._live_bookmark: Callable[[], Bookmark] | None = None
        # The file that was last written or loaded, and the step that it holds.
        self._file: tuple[Path, int] | None = None
        # The newest checkpoint when this trainer last trained or was told to load another.
        self._passed_over: Path | None = None
        self._configured: dict[str, Any] = {}

    @property
    def checkpoint(self) -> Checkpoint:
        return self._checkpoint

    @property
    def _store(self) -> Store | None:
        return self._engine.store if self._engine else None

    def _note_configuration(self) -> None:
        self._configured = {
            "optimizer": self.optimizer and _entries.describe_optimizer(self.optimizer, self.model),
            "schedulers": _entries.describe_schedulers(self.schedulers),
        }

    def save_checkpoint(self) -> None:
        """Writes a checkpoint of the current step into `model_dir`. Every rank must call it."""
        state = self._state()
        path = self._checkpoint._free_path(self.model_dir, self.global_step)
        path = path if self._running is None else self._running.strategy.broadcast(path)
        self._write_checkpoint(state, path)
        self._file = path, self.global_step
        self.logger.info(f"Saved {path}")
        self.call("on_after_save_checkpoint", str(path))

    def _state(self) -> State:
        bookmark = self._live_bookmark() if self._live_bookmark else self._bookmark
        scaler = self._precision.scaler
        state: State = {"model": self.model.state_dict(), "global_step": self.global_step}
        if self.optimizer is not None:
            state["optimizer"] = self.optimizer.state_dict()
            state["schedulers"] = [each.state_dict() for each in self.schedulers]
        state["grad_scaler"] = {} if scaler is None else scaler.state_dict()
        if bookmark.data is not None:
            state["dataloader"] = bookmark.data
        places = [bookmark.place] * (self._running.world_size if self._running else 1)
        if len(places) > 1:
            dist.all_gather_object(places, bookmark.place)
        callbacks = {each.state_key: each.state_dict() for each in self._stateful_callbacks()}
        state[KEY] = {"version": VERSION, "fit": bookmark.fit, "ranks": places, "callbacks": callbacks}
        state[KEY] |= self._configured
        add_entry(state, self.model)
        self.call("on_save_checkpoint", state)
        self.call("postprocess_checkpoint", state)
        return state

    def _stateful_callbacks(self) -> list[pl.Callback]:
        callbacks = (*self.get_callbacks(Callback), *self._lightning_callbacks)
        return [each for each in callbacks if type(each).state_dict is not pl.Callback.state_dict]

    def _write_checkpoint(self, state: Mapping[str, Any], path: str | os.PathLike) -> None:
        if self._is_global_zero:
            self._on_host(lambda: _checkpoint_mdl.write(state, os.fspath(path), self._store))
        if self._running is not None:
            self._running.strategy.barrier()

    def load_checkpoint(self, ckpt_path: str | os.PathLike | None = None) -> None:
        """Loads that checkpoint or, without a path, the newest one in `model_dir` if autoloading is on."""
        self._load(self._newest() if ckpt_path is None else ckpt_path)
        self._passed_over = self._newest()

    def _newest(self) -> Path | None:
        autoloads = self._checkpoint.autoload_last_checkpoint
        return self._checkpoint.get_latest_checkpoint(self.model_dir) if autoloads else None

    def _autoloaded(self) -> Path | None:
        """Nothing, if this trainer has gone on from the newest checkpoint, has written it or has passed it over."""
        newest = self._newest()
        return None if newest in (self._file and self._file[0], self._passed_over) else newest

    def _load(self, path: str | os.PathLike | None, *, restart: bool = False, held: State | None = None) -> None:
        """``held`` is the state that ``path`` holds, where the previous phase has left it in memory."""
        self.call("on_before_load_checkpoint", None if path is None else os.fspath(path))
        if path is None:
            return
        source = os.fspath(path)
        self.logger.info(f"{'Resuming from' if restart else 'Loading' if held is None else 'Going on from'} {source}")
        with self._reading(source, held) as state:
            own = _own_entry(state, source)
            if "model" in state:  # Before any callback looks there for masks.
                state["model"] = as_weights_of(self.model, state["model"])
            inherit_origin(self.model, state)
            saved = read_entry(state)
            for callback in self.all_callbacks:
                # It chooses what a run starts from. A run that was interrupted needs everything.
                skipped = restart and isinstance(callback, LoadCheckpointStates)
                if not skipped and hasattr(callback, "preprocess_checkpoint"):
                    callback.preprocess_checkpoint(self, state)
            # A recipe tells of changes between its phases before the first one.
            if "model" in state and not self._follows_a_phase:
                warn_of_drift(saved, self.model, source)
            self._on_host(lambda: self._apply(state, own, source, restart=restart))
            self.call("on_load_checkpoint", state)
        self._file, self._passed_over = (Path(os.path.abspath(path)), self.global_step), None

    @contextlib.contextmanager
    def _reading(self, path: str, held: State | None) -> Iterator[State]:
        if held is not None:
            yield held
            # What this phase has not taken is freed.
            held.clear()
        else:
            with _checkpoint_mdl.reading(path, self._store) as state:
                yield state

    def _apply(self, state: State, own: State, source: str, *, restart: bool) -> None:
        if "model" in state:
            with self._engine.loading(self.model) if self._engine else contextlib.nullcontext():
                strict = not self._checkpoint.disable_strict_checkpoint_loading
                _entries.load_weights(self.model, state["model"], source, strict=strict)
        self.global_step = int(state.get("global_step", self.global_step))
        if self.optimizer is not None:
            self._apply_optimizer(state, own, source, restart=restart)
        if self._precision.scaler is not None and "scale" in state.get("grad_scaler", ()):
            self._precision.scaler.load_state_dict(state["grad_scaler"])
        places, rank = own.get("ranks", ()), self._running.global_rank if self._running else 0
        continues = "global_step" in state or "dataloader" in state
        self._bookmark = Bookmark(
            data=state.get("dataloader"),
            place=places[rank] if continues and rank < len(places) else None,
            fit=own.get("fit") if restart else None,
        )
        for callback in self._stateful_callbacks() if "global_step" in state else ():
            if callback.state_key in own.get("callbacks", ()):
                callback.load_state_dict(own["callbacks"][callback.state_key])

    def _apply_optimizer(self, state: State, own: State, source: str, *, restart: bool) -> None:
        assert self.optimizer is not None
        saved = [state["lr_scheduler"]] if "lr_scheduler" in state else state.get("schedulers")
        now = self._configured["schedulers"]
        then = own.get("schedulers", now)
        if saved is not None and then != now:
            if (self._follows_a_phase and not restart) or [kind for kind, _ in then] != [kind for kind, _ in now]:
                saved = None
                self.logger.info("The schedule is a new one, so it starts at its beginning.")
            else:
                advice = "To start it at its beginning, leave `schedulers` out of LoadCheckpointStates."
                warnings.warn(
                    f"The schedule has changed, and goes on from its step in {source}. {advice}", stacklevel=2
                )
        if "optimizer" in state:
            _entries.load_optimizer(
                self.optimizer,
                state["optimizer"],
                source,
                now=self._configured["optimizer"],
                then=own.get("optimizer"),
                with_options=saved is not None and then == now,
            )
            if self._engine is not None:
                self._engine.adopt_state(self.optimizer)
        if saved:
            _entries.load_schedulers(self.schedulers, saved, source)


def _own_entry(state: State, source: str) -> State:
    if "model" not in state and not state.keys() & {"optimizer", "global_step"}:
        raise CheckpointError.about(source, f"it is not a trainer's checkpoint. Its entries are {list(state)[:8]}.")
    own = state.get(KEY, {})
    if own and own.get("version") != VERSION:
        raise CheckpointError.about(source, wrong_version(f"its entry {KEY!r}", own.get("version"), VERSION))
    return own
