"""Knows at any moment of `fit` where a resumed run would have to start."""

import copy
import enum
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch import Tensor

from lightning_wse.plugin._lightning import hooks, logged
from lightning_wse.plugin._lightning.feed import Feed
from lightning_wse.plugin._lightning.settings import Settings
from lightning_wse.plugin._position._random import Generators, States
from lightning_wse.streaming._optimizer import parameters_of

Snapshot = dict[str, Any]


class Phase(str, enum.Enum):
    """What comes next. A phase named after a hook runs that hook wherever it is still pending."""

    EPOCH = "epoch"
    EPOCH_START = "on_train_epoch_start"
    BATCH = "batch"
    SCHEDULERS = "schedulers"
    BATCH_END = "on_train_batch_end"
    VALIDATION = "validation"
    VALIDATION_END = "on_validation_end"
    EPOCH_END = "on_train_epoch_end"


_HOOKS = {phase.value for phase in Phase if phase.value.startswith("on_")}
_BEFORE_UPDATE = {"on_before_optimizer_step", "configure_gradient_clipping"}


def stack() -> list[FrameType]:
    """Innermost first."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe())]


class Recorder:
    """A save between hooks records that moment. A save anywhere else records the last `mark` before it."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self.trainer = trainer
        self.train = Feed(training=True)
        self.validation = Feed(training=False)
        self.globals = Generators()
        self.settings = Settings(trainer)
        self.inherited = logged.Inherited(trainer)
        # The epoch's counters as it began, and as they are inside it.
        self.epoch_progress: dict[str, Any] = {}
        self.sampler_epoch = 0
        self.loader_origin: dict[str, Any] = {}
        # The optimizers, by index, whose gradients have not been used yet.
        self.unspent: set[int] = set()
        # Whether those gradients differ between ranks.
        self.unaveraged = False
        # Whether a save is for a restart of the same job, which has to end as this run was about to.
        self.for_restart = False
        self.frozen: Snapshot | None = None
        self._mark: Snapshot | None = None
        self._window: Snapshot | None = None
        self._window_at_end: Snapshot | None = None
        self._done: set[str] = set()

    def random_states(self) -> States:
        states, device = self.globals.states(), self.trainer.strategy.root_device
        if device.type == "cuda":
            states["cuda"] = torch.cuda.get_rng_state(device).numpy().tobytes()
        return states

    def restore_random_states(self, states: States) -> None:
        self.globals.restore(states)
        device = self.trainer.strategy.root_device
        if device.type == "cuda" and "cuda" in states:
            torch.cuda.set_rng_state(torch.frombuffer(bytearray(states["cuda"]), dtype=torch.uint8), device)

    def _snapshot(self, phase: Phase, *, in_hook: bool = True) -> Snapshot:
        loop = self.trainer.fit_loop
        epoch_loop = loop.epoch_loop
        return {
            "phase": phase.value,
            "pending": None,
            "epoch_progress": self.epoch_progress,
            "batch_progress": epoch_loop.batch_progress.state_dict(),
            "batches_in_epoch": self.trainer.num_training_batches,
            "batches_that_stepped": epoch_loop._batches_that_stepped,
            "sampler_epoch": self.sampler_epoch,
            "loader_origin": self.loader_origin,
            "validation_loaded_in": epoch_loop.val_loop._last_val_dl_reload_epoch,
            "random": self.random_states(),
            "train": self.train.snapshot(loop._data_fetcher),
            "validation": self.validation.snapshot(),
            "logged": logged.sums(self.trainer),
            "settings": self.settings.changes(in_hook=in_hook),
            "accumulation": self.trainer.accumulate_grad_batches,
            "unspent": sorted(self.unspent),
            "inexact": [],
        }

    def mark(self, phase: Phase, *, with_metrics: bool = False) -> None:
        self._mark = self._snapshot(phase, in_hook=False)
        self._done = set()
        if with_metrics:
            self._mark["metrics"] = logged.metric_states(self.trainer.lightning_module)
        if not self.unspent:
            self._window = self._mark

    def forget(self) -> None:
        self.frozen = self._mark = self._window = self._window_at_end = None

    def began(self, work: str) -> None:
        """``work`` is "forward" or "backward". Either may leave gradients with any optimizer."""
        self._done.add(work)
        self.unspent = set(range(len(self.trainer.optimizers)))

    def updating(self) -> None:
        self._done.add("updating")

    def updated(self, optimizer: object) -> None:
        self._done = self._done - {"updating"} | {"update"}
        self.unspent -= {index for index, each in enumerate(self.trainer.optimizers) if each is optimizer}

    def cut(self) -> None:
        """For a run that stops early. Lightning now ends the epoch, which the run that never stopped does not do."""
        if self.frozen is None and self._mark is not None:
            self.frozen = self._completed(self._mark) | {"cut": True, "rates": copy.deepcopy(rates(self.trainer))}

    def freeze(self, error: BaseException | None) -> None:
        """For a run that has ended, so that any later save describes its end."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if error else []
        self.frozen = self.frozen or self._capture(reversed(frames))
        if self.unspent and self._window is not None:
            self._window_at_end = self._completed(self._window)

    def capture(self) -> Snapshot | None:
        """None before the first epoch, when there is nothing to resume."""
        frames = stack()
        state = dict(self.frozen or self._capture(frames) or {})
        if not state:
            return None
        if "rates" in state and repr(state["rates"]) == repr(rates(self.trainer)):
            del state["rates"]
        state["owes_end"] = self.for_restart
        state["should_stop"] = self.for_restart and bool(self.trainer.should_stop)
        if self.for_restart and self.trainer.validating:
            # The early end of the epoch is still to come.
            state.pop("cut", None)
        elif self.for_restart and "cut" in state:
            # What `on_train_end` would find. A run that goes on uses those from before the early end.
            sums = move_data_to_device(logged.sums(self.trainer), "cpu")
            state["at_end"] = {"logged": sums, "random": self.random_states()}
        savers = [call.owner for call in hooks.calls_in(frames)]
        # ModelCheckpoint leaves out of its own state what keeps it from saving twice in one step.
        state["savers"] = {
            name: [
                self.trainer.global_step
                if any(each is callback for each in savers)
                else callback._last_global_step_saved,
                callback._defer_save_until_validation and not any(each is callback for each in savers),
            ]
            for name, callback in hooks.named_callbacks(self.trainer).items()
            if isinstance(callback, ModelCheckpoint)
        }
        return state

    def _capture(self, frames: Iterable[FrameType]) -> Snapshot | None:
        if not self.epoch_progress or self.trainer.fit_loop._data_fetcher is None:
            return None
        calls = list(hooks.calls_in(frames))
        module = self.trainer.lightning_module
        for call in calls:
            if call.hook in _HOOKS:
                state = self._snapshot(Phase(call.hook)) | {"pending": hooks.pending_after(self.trainer, call)}
                if call.hook == Phase.BATCH_END:
                    state["outputs"] = _plain(call.arguments[0])
                return self._completed(state)
            if call.hook == "on_validation_epoch_end" and call.owner is module and not self.trainer.interrupted:
                # It is the last hook before the results are published, which reading them does.
                _ = self.trainer.callback_metrics
                return self._completed(self._snapshot(Phase.VALIDATION_END))
        if self._mark is None:
            return None
        if "updating" in self._done and not _BEFORE_UPDATE & {call.hook for call in calls}:
            torn = "it was saved in the middle of an optimizer step, so some weights may take that step twice"
            return self._completed(self._rewound(torn))
        if "update" in self._done:
            note = "it was saved inside a training step, after an optimizer step, and the rest of that step is not run"
            state = self._snapshot(Phase.SCHEDULERS) | {"settings": self._mark["settings"], "inexact": [note]}
            return self._completed(state)
        return self._completed(self._rewound())

    def _rewound(self, *notes: str) -> Snapshot:
        assert self._mark is not None
        state, inexact, module = self._mark, list(notes), self.trainer.lightning_module
        if "backward" in self._done and state["unspent"]:
            if module.automatic_optimization and self._window is not None:
                # The gradients hold part of this batch. The weights are still those that their sum began with.
                state = self._window
            else:
                inexact.append("the gradients already held part of the batch that is run again")
        if self._done and _has_running_statistics(module):
            inexact.append(
                "it was saved inside a training step, which is run again, so running statistics see it twice"
            )
        callbacks = hooks.named_callbacks(self.trainer).values()
        if self.trainer.validating and any(isinstance(each, WeightAveraging) for each in callbacks):
            inexact.append(
                "it was saved inside a validation, when the weights and their average may have changed places"
            )
        return state | {"inexact": inexact}

    def _completed(self, snapshot: Snapshot) -> Snapshot:
        if "metrics" not in snapshot:
            snapshot = snapshot | {"metrics": logged.metric_states(self.trainer.lightning_module)}
        between = snapshot["phase"] in (Phase.EPOCH, Phase.EPOCH_START, Phase.EPOCH_END)
        return {
            **snapshot,
            # Unpickling another rank's CUDA tensor would open a context on its GPU.
            "logged": move_data_to_device(snapshot["logged"], "cpu"),
            "train": self.train.completed(snapshot["train"], between or snapshot["batch_progress"]["is_last_batch"]),
            "validation": self.validation.completed(snapshot["validation"]),
        }

    def before_this_sum(self, state: Snapshot) -> Snapshot | None:
        """In place of ``state``, the moment at which its unfinished sum of gradients began, if it can be redone."""
        if self._window is None or not self.trainer.lightning_module.automatic_optimization:
            return None
        note = (
            "the ranks' unfinished sums of gradients were too large to save, so the batches since the last optimizer "
            "step are run again, with their hooks"
        )
        kept = {"savers": state["savers"], "owes_end": state["owes_end"], "should_stop": False, "inexact": [note]}
        return (self._window_at_end or self._completed(self._window)) | kept

    def gradients(self, state: Snapshot) -> dict[str, Tensor]:
        optimizers = [each for index, each in enumerate(self.trainer.optimizers) if index in state["unspent"]]
        unspent = {id(each) for optimizer in optimizers for each in parameters_of(optimizer)}
        parameters = self.trainer.lightning_module.named_parameters()
        return {name: each.grad.detach() for name, each in parameters if id(each) in unspent and each.grad is not None}


def rates(trainer: "pl.Trainer") -> dict[str, Any]:
    """What stepping a scheduler changes."""
    return {
        "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        "groups": [
            [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
            for optimizer in trainer.optimizers
        ],
    }


def _has_running_statistics(module: torch.nn.Module) -> bool:
    return any(getattr(each, "track_running_stats", False) and each.training for each in module.modules())


def _plain(outputs: Any) -> Any:
    """A step's loss and other single numbers. Anything larger, such as logits, would swell the checkpoint."""
    if isinstance(outputs, dict):
        return {key: plain for key, value in outputs.items() if (plain := _plain(value)) is not None}
    if isinstance(outputs, Tensor):
        return outputs.detach().to("cpu", copy=True) if outputs.numel() == 1 else None
    return outputs if type(outputs) in (int, float, bool, str) else None
