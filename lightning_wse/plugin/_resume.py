"""The part of the strategy that makes a resumed run continue as if it had never stopped."""

import contextlib
import pickle
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from lightning_wse.plugin._lightning.loops import Fit, counters, following, restoring_for_a_tuner
from lightning_wse.plugin._lightning.plain import plain
from lightning_wse.plugin._lightning.recorder import Recorder, Snapshot
from lightning_wse.plugin._lightning.resumption import Resumption
from lightning_wse.plugin._lightning.signals import Signals, count_as_last, is_source_and_last, sigterm_checkpoint
from lightning_wse.plugin._patching import swapped
from lightning_wse.plugin._ranks import Ranks
from lightning_wse.streaming._compact import as_plain

KEY = "wse_resume"
VERSION = 1
# How long a rank that saves after an exception waits for the others to fail too.
_PATIENCE = timedelta(seconds=3)
# For the tensors that differ between ranks, over all of them. They pass through memory on their way to the file.
_MOST_OWN_BYTES = 64 * 2**20


class ExactResume(Ranks):
    _averages: bool
    _buffers_due: bool
    _fit: Fit | None = None
    _signals: Signals | None = None
    _patches: contextlib.ExitStack | None = None
    _sigterm_path: str | None = None
    # What a resumed run saves until it has moved on.
    _loaded: Mapping[str, Any] | None = None
    _saves_after_failure = 0

    @property
    def _trainer(self) -> "pl.Trainer":
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    def _path_for_sigterm(self, trainer: "pl.Trainer") -> str:
        self._sigterm_path = self._sigterm_path or sigterm_checkpoint(trainer)
        return self._sigterm_path

    def setup_environment(self) -> None:
        super().setup_environment()
        trainer = self._trainer
        self._patches = contextlib.ExitStack()
        self._signals = Signals(trainer)
        self._patches.enter_context(self._signals.deferred())
        self._path_for_sigterm(trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            self._loaded = None
            self._fit = Fit(Recorder(trainer), self._safe_point, self._report, self._same_on_all_ranks, self._finishing)
            self._patches.enter_context(following(trainer, self._fit))

    def teardown(self) -> None:
        try:
            super().teardown()
        finally:
            if self._patches is not None:
                self._patches.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_fit": None, "_signals": None, "_patches": None, "_loaded": None}

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._fit is not None:
            self._fit.recorder.began("forward")
        return super().training_step(*args, **kwargs)

    def pre_backward(self, closure_loss: Tensor) -> None:
        if self._fit is not None:
            self._fit.recorder.began("backward")
            self._fit.recorder.unaveraged = self.is_distributed and not self._averages
        super().pre_backward(closure_loss)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: torch.nn.Module | None = None, **kwargs: Any
    ) -> Any:
        if self._fit is None:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        recorder = self._fit.recorder

        def recorded_closure() -> Any:
            loss = closure()
            recorder.updating()
            return loss

        result = super().optimizer_step(optimizer, recorded_closure, model, **kwargs)
        recorder.updated(optimizer)
        return result

    def _safe_point(self) -> None:
        """Every rank is here, between two batches. A signal to any one of them is acted on by all."""
        assert self._fit is not None
        assert self._signals is not None
        signals = self._signals
        stop, requeue = signals.stop_signal, signals.requeue_signal
        if self._connected:
            requests = torch.tensor([stop, requeue], device=self.root_device)
            dist.all_reduce(requests, dist.ReduceOp.MAX)
            stop, requeue = requests.tolist()
        with swapped(self._fit.recorder, for_restart=True):
            if requeue:
                signals.requeue(requeue)
            if stop and getattr(self.lightning_module, "_saves_on_sigterm", False):
                signals.raise_stop()
            if stop:
                # The sanity check has nothing to save, and would replace what an earlier run saved.
                signals.stop(None if self._trainer.sanity_checking else self._sigterm_path)

    def _finishing(self) -> None:
        """Brings SIGTERM's file up to date if it is still "last". It may be the only checkpoint, so it stays."""
        assert self._fit is not None
        path = self._path_for_sigterm(self._trainer)
        if self._gather(self.is_global_zero and is_source_and_last(self._trainer, path))[0]:
            try:
                with swapped(self._fit.recorder, for_restart=True):
                    self._trainer.save_checkpoint(path, weights_only=False)
            except OSError as error:
                rank_zero_warn(f"{path} still holds the step that this run resumed from: {error}")

    def _same_on_all_ranks(self, value: object) -> bool:
        return all(each == value for each in self._gather(value))

    def _report(self, inexact: list[str]) -> None:
        reasons = dict.fromkeys(reason for each in self._gather(inexact) for reason in each)
        if reasons:
            rank_zero_warn(
                f"Resuming from {self._trainer.ckpt_path} is not exact: {'; '.join(reasons)}. The weights, optimizers, "
                "schedulers and step count carry over."
            )

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        if "optimizer_states" in checkpoint and (entry := self._entry()) is not None:
            entry = {**entry, "counters": counters(self._trainer.fit_loop.state_dict())}
            checkpoint = {**checkpoint, KEY: plain(entry)}
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def _entry(self) -> Mapping[str, Any] | None:
        if self._fit is None:
            return None
        if self._fit.planned or self._fit.resumption:
            return self._loaded
        state = self._fit.recorder.capture()
        if state is None:
            return None
        recorder, module = self._fit.recorder, self._trainer.lightning_module
        shared = {name: as_plain(each) for name, each in recorder.gradients(state).items()}
        if state["unspent"] and recorder.unaveraged:
            if self._few_bytes(each for each in module.parameters() if each.requires_grad):
                state["gradients"], shared = _copies(shared), {}
            elif (earlier := recorder.before_this_sum(state)) is not None:
                state, shared = earlier, {}
            else:
                state["inexact"] = [*state["inexact"], "the unfinished sums of gradients are rank 0's on every rank"]
        state["buffers_due"] = self._buffers_due
        buffers = dict(module.named_buffers())
        if not self.is_global_zero and not self._buffers_due and self._few_bytes(buffers.values()):
            state["buffers"] = _copies(buffers)
        failed = self._trainer.interrupted and not self._trainer.received_sigterm
        states = self._collect_after_failure(state) if failed and self._connected else self._gather(state)
        for each in filter(None, states):
            own = each.get("buffers", {}).items()
            each["buffers"] = {name: value for name, value in own if not value.equal(buffers[name].cpu())}
        return {"version": VERSION, "ranks": states, "gradients": shared}

    def _few_bytes(self, tensors: Iterable[Tensor]) -> bool:
        return sum(each.numel() * each.element_size() for each in tensors) * self.world_size <= _MOST_OWN_BYTES

    def _collect_after_failure(self, state: Snapshot) -> list[Any]:
        """Through the store, not a collective: the other ranks may be anywhere, or gone. Those have None."""
        self._saves_after_failure += 1
        states: list[Any] = [None] * self.world_size
        states[self.global_rank] = state
        keys = [f"{KEY}/{self._trainer.global_step}/{self._saves_after_failure}/{rank}" for rank in range(len(states))]
        with contextlib.suppress(dist.DistError):
            assert dist.group.WORLD is not None
            store = dist.group.WORLD.get_group_store()
            store.set(keys[self.global_rank], pickle.dumps(state))  # type: ignore[arg-type]
            store.wait(keys, _PATIENCE)
            others = [pickle.loads(store.get(key)) for key in keys]
            if all(each[name] == state[name] for each in others for name in ("phase", "batch_progress", "pending")):
                states = others
        return states

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._fit is not None and self._trainer.state.fn == TrainerFn.FITTING and not restoring_for_a_tuner():
            self._plan_resumption(self._fit, checkpoint)
        super().load_model_state_dict(checkpoint, strict)

    def _plan_resumption(self, fit: Fit, checkpoint: Mapping[str, Any]) -> None:
        entry = checkpoint.get(KEY)
        if entry is not None and entry.get("version") != VERSION:
            raise ValueError(
                f"The entry {KEY!r} of {self._trainer.ckpt_path} has format version {entry.get('version')}, and this "
                f"release reads version {VERSION}. Upgrade lightning-wse, or delete that entry to resume inexactly."
            )
        if entry is None:
            fit.foreign = True
            return
        states, obstacle = entry["ranks"], None
        if len(states) != self.world_size:
            obstacle = f"it was saved by {len(states)} ranks and this run has {self.world_size}"
        elif any(state is None for state in states):
            obstacle = "it was saved after a failure that not every rank lived to record"
        state = states[self.global_rank] if self.global_rank < len(states) else None
        if state is None:
            # Another rank's random state would give both the same dropout.
            state = {key: value for key, value in next(filter(None, states)).items() if key != "random"}
        fit.planned = Resumption(fit.recorder, state, obstacle, entry["counters"])
        fit.recorder.train.asleep = True
        self._loaded = entry

    def on_train_start(self) -> None:
        """Now, because the file is still mapped, and Lightning has just cleared the gradients."""
        entry, self._loaded = self._loaded, None
        resumption = self._fit and self._fit.resumption
        if self._fit is not None:
            self._fit.recorder.settings.begin(resumption.settings if resumption else {})
        if resumption and entry is not None and len(entry["ranks"]) == self.world_size and all(entry["ranks"]):
            self._restore_tensors(entry["ranks"][self.global_rank], entry["gradients"])
        del entry
        super().on_train_start()

    def _restore_tensors(self, state: Snapshot, shared: dict[str, Tensor]) -> None:
        assert self._fit is not None
        module = self._trainer.lightning_module
        self._fit.recorder.unaveraged = "gradients" in state
        gradients = state.pop("gradients", shared)
        for name, parameter in module.named_parameters():
            if name in gradients:
                parameter.grad = gradients.pop(name).to(parameter.dtype)
        # This moves them into MemoryX.
        self._engine.refresh()
        self._buffers_due = state["buffers_due"]
        for name, buffer in module.named_buffers():
            if name in state["buffers"]:
                buffer.data = state["buffers"][name].to(buffer, copy=True)


def _copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def _sigterm_path_of(trainer: "pl.Trainer") -> str | None:
    return trainer.strategy._path_for_sigterm(trainer) if isinstance(trainer.strategy, ExactResume) else None


count_as_last(_sigterm_path_of)
