"""The file in a run's folder that says which phases have started and which have finished."""

import dataclasses
import json
import os
from pathlib import Path

from lightning_wse._atomic import atomic_write
from lightning_wse._checks import wrong_version
from lightning_wse.recipe._errors import UsageError

NAME = "phases.json"
VERSION = 1


@dataclasses.dataclass
class Entry:
    identity: str
    settings: dict[str, str]
    finished: bool = False
    # The paths are relative to the run's folder if they lie inside it, so that it can be moved.
    checkpoint: str | None = None
    best: str | None = None
    # The last few that the phase began to save, the newest first.
    saves: list[str] = dataclasses.field(default_factory=list)
    logged_steps: int = 0


class Record:
    """Every rank keeps one, and global rank 0 writes it."""

    def __init__(self, folder: Path, *, writes: bool) -> None:
        self.folder = Path(os.path.abspath(folder))
        self.path = folder / NAME
        self._writes = writes
        self.entries: dict[int, Entry] = {}
        self.log_versions: dict[str, int | str] = {}

    def read(self) -> "Record":
        if not self.path.exists():
            return self
        try:
            saved = json.loads(self.path.read_bytes())
            if saved["version"] != VERSION:
                raise UsageError(wrong_version(str(self.path), saved["version"], VERSION))
            self.entries = {int(number) - 1: Entry(**entry) for number, entry in saved["phases"].items()}
            self.log_versions = dict(saved["log_versions"])
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UsageError(
                f"{self.path} is damaged, or is not a record of phases ({error!r:.100}). Move it away to start from "
                "the first phase, or give this run another folder."
            ) from error
        return self

    def put(self, index: int, entry: Entry) -> None:
        """What came after that phase no longer follows from it."""
        self.entries = {at: each for at, each in self.entries.items() if at < index} | {index: entry}
        self.write()

    def write(self) -> None:
        if self._writes:
            phases = {str(index + 1): dataclasses.asdict(entry) for index, entry in self.entries.items()}
            saved = {"version": VERSION, "log_versions": self.log_versions, "phases": phases}
            with atomic_write(self.path) as file:
                file.write(json.dumps(saved, indent=1).encode())

    def shortened(self, path: str | os.PathLike[str]) -> str:
        if "://" in str(path):
            return str(path)
        whole = Path(os.path.abspath(path))
        return str(whole.relative_to(self.folder) if whole.is_relative_to(self.folder) else whole)

    def resolved(self, path: str) -> str:
        return path if "://" in path else str(self.folder / path)
