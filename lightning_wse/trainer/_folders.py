"""One trainer's places in `model_dir`, laid out as Model Zoo lays them out."""

import contextlib
import json
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_wse._atomic import atomic_link

_LOGS = "cerebras_logs"


class Folders:
    """Only the rank that ``writes`` makes anything."""

    def __init__(self, model_dir: Path, *, writes: bool) -> None:
        self._writes = writes
        self.summary = _new_run(model_dir) if writes else model_dir / _stamp(time.time())
        self.work = self.artifacts = model_dir / _LOGS / self.summary.name
        self._log = self.artifacts / "run.log"
        if writes:
            self.artifacts.mkdir(parents=True, exist_ok=True)
            self._log.touch()
            atomic_link(model_dir / _LOGS / "latest", self.artifacts)
            atomic_link(model_dir / "latest_run.log", self._log)
            atomic_link(self.summary / "run.log", self._log)
        self._executors = 0

    def save_params(self, given: str, resolved: str) -> None:
        if self._writes:
            (self.summary / "trainer_params.yaml").write_text(given, encoding="utf-8")
            (self.artifacts / "trainer_params.yaml").write_text(resolved, encoding="utf-8")

    @contextlib.contextmanager
    def executing(self, **metadata: Any) -> Iterator[None]:
        """Gives a training segment or a validation a folder of its own."""
        self._executors += 1
        outer, self.work = self.work, self.artifacts / "executors" / f"{self._executors:06}"
        if self._writes:
            self.work.mkdir(parents=True)
            (self.work / "metadata.json").write_text(json.dumps(metadata), encoding="utf-8")
            atomic_link(self.work.parent / "latest", self.work)
        try:
            yield
        finally:
            self.work = outer

    @contextlib.contextmanager
    def logging(self, level: str) -> Iterator[None]:
        """Sends the package's messages to `run.log`, and to the console unless the script has set up logging."""
        logger = logging.getLogger("lightning_wse")
        with contextlib.ExitStack() as stack:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level if self._writes else logging.ERROR)
            handlers: list[logging.Handler] = [] if logger.hasHandlers() else [logging.StreamHandler(sys.stdout)]
            if self._writes:
                handlers.append(logging.FileHandler(self._log, encoding="utf-8"))
            for handler in handlers:
                handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s: %(message)s"))
                logger.addHandler(handler)
                stack.callback(handler.close)
                stack.callback(logger.removeHandler, handler)
            yield


def _stamp(seconds: float) -> str:
    return time.strftime("%Y%m%d_%H%M%S", time.localtime(seconds))


def _new_run(model_dir: Path) -> Path:
    """Named by the time, or by the first free second after it."""
    model_dir.mkdir(parents=True, exist_ok=True)
    seconds = time.time()
    while True:
        with contextlib.suppress(FileExistsError):
            (model_dir / _stamp(seconds)).mkdir()
            return model_dir / _stamp(seconds)
        seconds += 1
