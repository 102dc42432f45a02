"""The part of the strategy that saves and loads checkpoints."""

import contextlib
import gc
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, cast

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerFn

from lightning_wse._atomic import atomic_link
from lightning_wse.formats._mdl_lightning import LEFT_OUT, warn_of_left_out
from lightning_wse.plugin import _frozen
from lightning_wse.plugin._checkpoint_fit import check_fit
from lightning_wse.plugin._checkpoint_io import StreamingCheckpointIO, checkpoint_io_for, write_as_named
from lightning_wse.plugin._checkpoint_reader import (
    LIGHTNING_VERSION,
    CheckpointError,
    Mapped,
    check_kind,
    fetch,
    not_lightning,
    read,
)
from lightning_wse.plugin._ranks import Ranks
from lightning_wse.plugin._sweeper import sweeping, sweeping_behind


class Checkpoints(Ranks):
    _exclude_frozen = False
    _base: _frozen.Base | None = None
    _last_names: tuple[str, ...] = ()
    _saved_path: str | Path | None = None
    _loaded_path: str | Path = "the checkpoint"
    # From the load of a checkpoint until the loop starts: its mapping, and the sweep that keeps it out of memory.
    _loading: tuple[Mapped, contextlib.ExitStack] | None = None

    def set_world_ranks(self) -> None:
        super().set_world_ranks()
        self.checkpoint_io = checkpoint_io_for(self.checkpoint_io)

    def setup_environment(self) -> None:
        # The plugin can also be assigned after the Trainer is built.
        self.checkpoint_io = checkpoint_io_for(self.checkpoint_io)
        super().setup_environment()

    def setup_precision_plugin(self) -> None:
        """The one step of ``setup`` that every kind of run takes, with the model complete."""
        super().setup_precision_plugin()
        assert self.lightning_module is not None
        callbacks = self.lightning_module.trainer.checkpoint_callbacks
        self._last_names = tuple(each.CHECKPOINT_NAME_LAST for each in callbacks if isinstance(each, ModelCheckpoint))
        self._remember_base()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        with self._failing_together():
            if self.is_global_zero:
                self._engine.on_host(lambda: self._write(checkpoint, filepath, storage_options))
        self._saved_path = filepath

    def _write(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any) -> None:
        self._remember_base()
        with self._keeping_ranks_alive(), sweeping_behind(checkpoint, self._engine.store):
            if self._base is not None and (module := self._base.module()) is not None:
                checkpoint = self._base.leave_out(checkpoint, module)
            if self._streams_files and storage_options is None and self._is_last_link(Path(path)):
                # Writing through it would overwrite one of the best checkpoints.
                write_as_named(checkpoint, path, follow_link=False)
            else:
                self.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)

    def remove_checkpoint(self, filepath: str | Path) -> None:
        """ModelCheckpoint moves its link only after this. A run killed in between would restart from nothing."""
        removed = Path(filepath)
        if self.is_global_zero and self._saved_path and os.path.isfile(self._saved_path) and not removed.is_symlink():
            for link in filter(self._is_last_link, removed.parent.glob("*")):
                if os.path.realpath(link) == os.path.realpath(removed):
                    atomic_link(link, Path(self._saved_path))
        super().remove_checkpoint(filepath)

    def _is_last_link(self, path: Path) -> bool:
        """Whether ``path`` is what ``save_last="link"`` makes: a link by that name to a checkpoint beside it."""
        named = path.name.startswith(self._last_names)
        return named and path.is_symlink() and Path(os.path.realpath(path)).is_relative_to(path.parent.resolve())

    @property
    def _streams_files(self) -> bool:
        return isinstance(self.checkpoint_io, StreamingCheckpointIO)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        self._stop_loading()
        mapped = None
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(self._fetch_once(checkpoint_path)) if self._streams_files else None
            with self._failing_together():
                if file is None:
                    checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
                else:
                    checkpoint, mapped = read(file, checkpoint_path, self._engine.store.folder, weights_only)
                _frozen.check_version(check_kind(checkpoint, checkpoint_path), checkpoint_path)
                if LIGHTNING_VERSION not in checkpoint:
                    raise not_lightning(checkpoint_path, LIGHTNING_VERSION)
        self._loaded_path = checkpoint_path
        if mapped is not None:
            self._start_loading(mapped)
        return checkpoint

    @contextlib.contextmanager
    def _fetch_once(self, path: str | Path) -> Iterator[IO[bytes]]:
        """One rank of each node downloads and verifies the file, and the others open that rank's descriptor."""
        scratch = self._engine.store.folder
        with contextlib.ExitStack() as stack:
            file = offer = None
            with self._failing_together():
                if self.local_rank == 0:
                    file = stack.enter_context(fetch(path, scratch))
                    offer = (self.node_rank, f"/proc/{os.getpid()}/fd/{file.fileno()}", os.fstat(file.fileno()))
            offers = self._gather(offer)
            with self._failing_together():
                for node, alias, status in filter(None, offers):
                    # Ranks in separate containers cannot see each other's descriptors.
                    with contextlib.suppress(OSError):
                        if file is None and node == self.node_rank and os.path.samestat(os.stat(alias), status):
                            file = stack.enter_context(open(alias, "rb"))
                file = file or stack.enter_context(fetch(path, scratch))
            yield file

    def _start_loading(self, mapped: Mapped) -> None:
        """The sweep outlasts this call, because callbacks read the checkpoint and write the weights between ours."""
        store = self._engine.store

        def release() -> None:
            mapped.release()
            store.release()

        self._loading = (mapped, contextlib.ExitStack())
        self._loading[1].enter_context(sweeping(release, mapped.in_use))

    def _finish_loading(self) -> None:
        if self._loading is not None and self._loading[0].in_use():
            gc.collect()
            self._engine.on_host(self._loading[0].copy_out_kept_tensors)
        self._stop_loading()

    def _stop_loading(self) -> None:
        loading, self._loading = self._loading, None
        if loading is not None:
            loading[1].close()

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module, path = self.lightning_module, self._loaded_path
        assert module is not None
        with self._failing_together():
            if "state_dict" not in checkpoint:
                raise not_lightning(path, "state_dict")
            self._remember_base()
            if _frozen.KEY in checkpoint:
                # The other ranks' weights are replaced by rank 0's.
                if self.is_global_zero:
                    with sweeping_behind(module.state_dict(), self._engine.store):
                        _frozen.check_base(cast(dict, checkpoint), module, path, strict)
                _frozen.fill_in(cast(dict, checkpoint), module)
            check_fit(module, checkpoint["state_dict"], path, strict)
        with self._failing_together(), self._engine.loading(module):
            super().load_model_state_dict(checkpoint, strict)
        if LEFT_OUT in checkpoint and module.trainer.state.fn == TrainerFn.FITTING:
            warn_of_left_out(checkpoint, path)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            with self._failing_together():
                try:
                    optimizer.load_state_dict(state)
                except (ValueError, KeyError) as error:
                    raise CheckpointError.about(
                        self._loaded_path,
                        f"its optimizer state does not fit this {type(optimizer).__name__} ({error}). Configure the "
                        "optimizer as it was when saved, or start a new run from load_from_checkpoint.",
                    ) from error
            self._engine.adopt_state(optimizer)

    def _remember_base(self) -> None:
        module = self.lightning_module
        known = self._base is not None and self._base.module() is module
        if self._exclude_frozen and self.is_global_zero and module is not None and not known:
            with sweeping_behind(module.state_dict(), self._engine.store):
                self._base = _frozen.Base(module, self.precision_plugin.precision)

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """An error on any rank is raised on all, so that none is left waiting for the others."""
        try:
            yield
        except Exception as error:
            kind = next((each for each in (FileNotFoundError, OSError) if isinstance(error, each)), CheckpointError)
            self._gather((kind, f"{error} (on rank {self.global_rank})"))
            raise
        failures: list[Any] = self._gather(None)
        for kind, message in filter(None, failures):
            raise kind(message)

    def on_train_start(self) -> None:
        self._finish_loading()
        if self._base is not None and self.lightning_module is not None:
            self._base.note_trainable(self.lightning_module)
        super().on_train_start()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._finish_loading()  # A callback may load one in the middle of an epoch.
        super().on_train_batch_start(batch, batch_idx)

    def on_validation_start(self) -> None:
        self._finish_loading()
        super().on_validation_start()

    def on_test_start(self) -> None:
        self._finish_loading()
        super().on_test_start()

    def on_predict_start(self) -> None:
        self._finish_loading()
        super().on_predict_start()

    def teardown(self) -> None:
        # After an error Lightning still holds the whole checkpoint, so nothing is copied out of it.
        self._stop_loading()
        super().teardown()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_loading": None, "_base": None}
