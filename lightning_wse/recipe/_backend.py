"""What the phases of one process share: MemoryX, the lock on their folder, and the answer to SIGTERM."""

import contextlib
import gc
import signal
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import Strategy

from lightning_wse import WSEStrategy
from lightning_wse._lock import holding
from lightning_wse.recipe._errors import UsageError
from lightning_wse.recipe._phase import Phase, notify


class Backend:
    def __init__(self) -> None:
        self._strategy: Strategy | None = None

    def next_trainer(self, phase: Phase, first: Iterable[Callback] = (), last: Iterable[Callback] = ()) -> Trainer:
        """Also frees whatever of the last phase nobody has taken."""
        phase.builder.seed()
        trainer = phase.builder.build_trainer([*first], [*last])
        earlier, self._strategy = self._strategy, trainer.strategy
        if earlier is None:
            return trainer
        if isinstance(earlier, WSEStrategy) and isinstance(trainer.strategy, WSEStrategy):
            trainer.strategy._share_memoryx(earlier)
        if earlier.lightning_module is not None:
            earlier.lightning_module.zero_grad()
        del earlier
        gc.collect()
        return trainer


def lock(stack: contextlib.ExitStack, folders: Iterable[Path], *, only_existing: bool = False) -> None:
    for folder in folders:
        if folder.exists() or not only_existing:
            stack.enter_context(holding(folder))


class Boundaries(Callback):
    """Both ends of a Trainer's call. Ranks agree at the start, and SIGTERM waits for the end to be recorded."""

    def __init__(self, decision: object, begin: Any) -> None:
        self._decision = decision
        self._begin = begin
        self._signalled = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Every rank has read the record by now, so it is safe to write.
        same = trainer.strategy.broadcast(self._decision) == self._decision
        if not trainer.strategy.reduce_boolean_decision(same):
            raise UsageError("the ranks disagree on where to go on from. Put the run's folder where all nodes see it.")
        self._begin(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._signalled:  # Before the Trainer had its own handler.
            signal.raise_signal(signal.SIGTERM)

    @contextlib.contextmanager
    def deferring_sigterm(self, trainer: Trainer, phase: Phase) -> Iterator[None]:
        """Otherwise a signal between the last step and the final checkpoint would lose the phase."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        earlier = signal.getsignal(signal.SIGTERM)

        def note(number: int, frame: Any) -> None:
            self._signalled = True
            if callable(earlier):
                earlier(number, frame)

        signal.signal(signal.SIGTERM, note)
        try:
            yield
            stop = trainer.strategy.reduce_boolean_decision(self._signalled, all=False)
        finally:
            signal.signal(signal.SIGTERM, earlier)
        if stop:
            notify(f"SIGTERM: stopped after {phase.label}. To continue, run the same command again.")
            raise SystemExit(0)
