"""A Model Zoo trainer as the `model` of a native recipe."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import yaml
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_wse.callbacks import Checkpoint, LoadCheckpointStates, Logging, MixedPrecision, TrainingLoop
from lightning_wse.callbacks import _checkpoint_entries as entries
from lightning_wse.formats import load_mdl
from lightning_wse.optim import OptimizerFactory
from lightning_wse.plugin._lightning import steering
from lightning_wse.trainer import _defaults
from lightning_wse.trainer._adapter import Adapter
from lightning_wse.trainer._data import loaders_in
from lightning_wse.trainer._fit import Fit
from lightning_wse.trainer._phase import PhaseContext
from lightning_wse.trainer._sources import check_exists
from lightning_wse.trainer._state import KEY, State
from lightning_wse.trainer._trainer import Trainer

AUTOLOAD = "autoload"
_ENTRIES = ("model", "optimizer", "schedulers", "global_step", "dataloader", "grad_scaler", "sparsity", "__metadata__")


@contextlib.contextmanager
def _about(argument: str) -> Iterator[None]:
    """Names the argument in a constructor's complaint, and keeps its traceback."""
    try:
        yield
    except ValueError as error:
        if type(error) is ValueError and not str(error).startswith(("schedulers: ", "sparsity: ")):
            error.args = (f"{argument}: {error}",)
        raise


class _HostedTrainer(Trainer):
    """What the hooks receive when a recipe's Lightning Trainer runs the module. It is set up in stages."""

    def __init__(self) -> None:
        self._file_params: dict[str, Any] | None = None
        # What the last checkpoint holds, as live tensors, for the next phase.
        self._written: State | None = None

    def _state(self) -> State:
        state = super()._state()
        self._written = state if self._fit and self._fit.is_over else None
        return state

    @property
    def _params(self) -> dict[str, Any] | None:
        return self._file_params


class ModelZooModule(Adapter):
    """Runs a model as `lightning_wse.Trainer` does, on the strategy and the data of a Lightning Trainer.

    It is what `lightning-wse config convert` makes of a Model Zoo file's `init`. It decides itself how long to train,
    when to validate, and what to log and save.

    Args:
        model: Makes the module, which takes a batch and returns the loss.
        model_dir: For checkpoints, events and logs.
        optimizer: Makes the optimizer and its parameter groups.
        schedulers: Each makes a scheduler from the optimizer.
        precision: By default float32, with no clipping.
        sparsity: What `SparsityCallback` takes. By default the weights are dense.
        loop: By default one epoch.
        checkpoint: When to save, and whether to load the newest checkpoint.
        logging: How often metrics pass.
        callbacks: Added to the default ones.
        loggers: Added to the default ones.
        without: The names of default callbacks and loggers to leave out.
        seed: Seeds torch before the model is built.
        ckpt_path: What to start from: a file, None, or "autoload" for the previous phase or the newest checkpoint.
        ckpt_paths: What `validate_all` validates: paths or globs. By default every checkpoint in `model_dir`.
    """

    def __init__(
        self,
        *,
        model: Callable[[], Module],
        model_dir: str = "./model_dir",
        optimizer: OptimizerFactory | None = None,
        schedulers: list[Callable[[Optimizer], LRScheduler]] | None = None,
        precision: MixedPrecision | None = None,
        sparsity: float | dict[str, Any] | list[Any] | None = None,
        loop: TrainingLoop | None = None,
        checkpoint: Checkpoint | None = None,
        logging: Logging | None = None,
        callbacks: list[pl.Callback] | None = None,
        loggers: list[pl.loggers.Logger] | None = None,
        without: list[str] | None = None,
        seed: int | None = None,
        ckpt_path: str | None = AUTOLOAD,
        ckpt_paths: list[str | None] | None = None,
    ) -> None:
        if unknown := set(without or ()) - set(_defaults.NAMES):
            raise ValueError(f"without: {sorted(unknown)} are not among the defaults, {', '.join(_defaults.NAMES)}.")
        of_loggers = [kind.__name__ for kind in _defaults.LOGGERS]
        listed_callbacks = [*(callbacks or ()), {name: None for name in without or () if name not in of_loggers}]
        listed_loggers = [*(loggers or ()), {name: None for name in without or () if name in of_loggers}]
        owner = _HostedTrainer()
        owner._configure(model_dir, precision, sparsity, loop, checkpoint, logging, listed_callbacks, listed_loggers)
        with _about("model"):
            owner._build_model(model, seed)
        super().__init__(owner)
        self._hosted = owner
        self.model_dir = owner.model_dir
        self._optimizer, self._schedulers, self._seed = optimizer, schedulers, seed
        self._ckpt_path, self._ckpt_paths = ckpt_path, ckpt_paths
        self._phase = PhaseContext()

    @property
    def _named_checkpoint(self) -> str | None:
        return None if self._ckpt_path == AUTOLOAD else self._ckpt_path

    @property
    def _autoloads(self) -> bool:
        return self._ckpt_path == AUTOLOAD and self._owner.checkpoint.autoload_last_checkpoint

    @property
    def _is_strict(self) -> bool:
        return not self._owner.checkpoint.disable_strict_checkpoint_loading

    def _loads(self, entry: str) -> bool:
        filters = self._owner.get_callbacks(LoadCheckpointStates)
        return all(each.states is None or entry in each.states for each in filters)

    def _check_entries(self, before: "ModelZooModule") -> None:
        """What this module loads, against what the one ``before`` saves. A user's callback may save anything."""
        if all(type(each).__module__.startswith("lightning_wse.") for each in before._owner.all_callbacks):
            for each in self._owner.get_callbacks(LoadCheckpointStates):
                entries.selected(self._owner, sorted(each.states or ()), _ENTRIES, "load_checkpoint_states")

    def _may_write(self, path: Path) -> bool:
        return path.is_relative_to(self.model_dir)

    def _least_final_step(self, first: int) -> int:
        loop = self._owner.loop
        return loop._least_final_step(first) if isinstance(loop, TrainingLoop) else first

    def _notices(self, *, has_float16: bool) -> list[str]:
        """For a module that will not run."""
        self._owner.precision._choose(torch.device("cpu"), streams=has_float16)
        return self._owner._without_effect()

    def _check(self, command: str | None) -> list[Optimizer]:
        """Raises what ``command`` would, with no side effect. None needs no file."""
        owner = self._owner
        if command in ("fit", None):
            with _about("optimizer"):
                owner._build_optimizer(self._optimizer, self._schedulers)
        if command not in ("fit", "validate", "validate_all", None):
            raise ValueError(f"A Model Zoo trainer has no `{command}`. Use fit, validate or validate_all.")
        if command == "fit":
            owner._check_fit()
        return owner._optimizers

    def _begin_phase(self, phase: PhaseContext, ckpt_paths: Sequence[str]) -> None:
        """``ckpt_paths``, if there are any, replace the module's own."""
        self._phase, self._hosted._file_params = phase, phase.params
        if ckpt_paths:
            self._ckpt_path, self._ckpt_paths = ckpt_paths[0], list(ckpt_paths)

    def _end_phase(self) -> tuple[State | None, Path | None]:
        handed, self._hosted._written = self._hosted._written, None
        self._owner._finalize()
        path, step = self._owner._file or (None, None)
        return handed, path if step == self._owner.global_step else None

    def setup(self, stage: str) -> None:
        owner, lightning, phase = self._owner, self.trainer, self._phase
        if lightning.ckpt_path is not None:
            raise ValueError("ckpt_path: give it to the ModelZooModule, which loads its own checkpoints.")
        if lightning.precision != "32-true":
            raise ValueError("trainer.precision: give the ModelZooModule its `precision` instead.")
        command = phase.command or stage
        owner._join(lightning)
        with owner._building():
            self._check(command)
        if phase.config is not None:
            given = yaml.safe_dump(phase.params, sort_keys=False) if phase.params else phase.config
            owner._folders.save_params(given, phase.config)
        owner._notices += phase.notices or ()
        owner._notice_given = phase.notices is None
        owner.call("pre_setup")
        owner._set_up()
        train, validation = steering.take_over_loaders(lightning)
        loaders, ckpt_path = loaders_in(validation), ... if self._ckpt_path == AUTOLOAD else self._ckpt_path
        if command == "fit":
            self._fit = Fit(owner, train, loaders, self._load, phase.identity, phase.must_save)
        elif command == "validate_all":
            self._validating = owner._validating_all(loaders, owner._checkpoints(self._ckpt_paths or ...), None)
        elif len(loaders) != 1:
            raise ValueError(f"validate takes exactly one loader, and has {len(loaders)}. Use validate_all.")
        else:
            check_exists(ckpt_path)
            self._validating = owner._validating_one(loaders[0], ckpt_path, None)
        super().setup(stage)

    def _load(self) -> None:
        owner, phase = self._owner, self._phase
        held, phase.state = phase.state, None
        if phase.restart and (own := self._newest_of_this_phase()):
            owner._load(own, restart=True)
        elif self._ckpt_path != AUTOLOAD:
            check_exists(self._ckpt_path)
            owner._load(self._ckpt_path)
        elif phase.checkpoint:
            owner._follows_a_phase = True
            owner._load(phase.checkpoint, held=held)
            if owner._bookmark.place is None:
                # Building the model draws other numbers when its weights are carried than when they are loaded.
                torch.manual_seed((self._seed or 0) + phase.number)
        else:
            owner._load(owner._newest())

    def _newest_of_this_phase(self) -> Path | None:
        """Not always the newest of all, since a phase that does not carry the global step counts from 0."""
        for path in reversed(self._owner.checkpoint.get_all_checkpoints(self.model_dir)):
            fit: Mapping[str, Any] = load_mdl(path, entries=[KEY]).get(KEY, {}).get("fit") or {}
            if fit.get("identity") == self._phase.identity:
                return path
        return None
