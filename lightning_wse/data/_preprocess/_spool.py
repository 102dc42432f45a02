"""The rows made so far, in order, and the record from which a killed run goes on."""

import collections
import contextlib
import dataclasses
import itertools
import json
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from lightning_wse._atomic import atomic_write
from lightning_wse.data._preprocess._job import Block, unlike

SKIPPED = "skipped.log"
VERSION = 2
_STATE = "state.json"
_SAVE_EVERY_SECONDS = 1.0


@dataclasses.dataclass
class State:
    fingerprint: str
    version: int = VERSION
    blocks: int = 0
    is_complete: bool = False
    rest: list[list[int]] = dataclasses.field(default_factory=list)
    shapes: dict[str, list[int]] | None = None
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    reasons: dict[str, int] = dataclasses.field(default_factory=dict)
    # Of the files, which may have grown since.
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)


def saved_state(folder: Path, fingerprint: str) -> State | None:
    """None unless it is of the same work, and its files are whole. Nothing is lost by starting again."""
    try:
        state = State(**json.loads((folder / _STATE).read_bytes()))
        is_whole = all((folder / name).stat().st_size >= size for name, size in state.sizes.items())
    except (OSError, ValueError, TypeError):
        return None
    return state if is_whole and (state.version, state.fingerprint) == (VERSION, fingerprint) else None


class Spool:
    def __init__(self, folder: Path, state: State, stack: contextlib.ExitStack) -> None:
        self.folder, self.state = folder, state
        self._files: dict[str, BinaryIO] = {}
        for name in ("chunks", "ends", SKIPPED):
            self._files[name] = file = stack.enter_context((folder / name).open("a+b"))
            file.truncate(state.sizes.get(name, 0))
            file.seek(0, os.SEEK_END)
        self._saved_at = time.monotonic()

    def add(self, block: Block) -> None:
        state, chunks = self.state, self._files["chunks"]
        if state.shapes and block.shapes and list(state.shapes.items()) != list(block.shapes.items()):
            raise ValueError(unlike(state.shapes, block.shapes))
        for chunk in block.content:
            chunks.write(chunk)
            self._files["ends"].write(struct.pack("<Q", chunks.tell()))
        for place, reason, details in block.skipped:
            line = " ".join(f"{place}: {reason}{': ' * bool(details)}{details}".splitlines())
            self._files[SKIPPED].write(f"{line}\n".encode(errors="backslashreplace"))
        state.counts = dict(collections.Counter(state.counts) + block.counts)
        state.reasons = dict(
            collections.Counter(state.reasons) + collections.Counter(each[1] for each in block.skipped)
        )
        state.blocks, state.is_complete = block.number + 1, block.is_last
        state.rest, state.shapes = block.rest, state.shapes or block.shapes
        if block.is_last or time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
            self._save()

    def _save(self) -> None:
        for name, file in self._files.items():
            file.flush()
            os.fsync(file.fileno())
            self.state.sizes[name] = file.tell()
        with atomic_write(self.folder / _STATE) as file:
            file.write(json.dumps(vars(self.state)).encode())
        self._saved_at = time.monotonic()

    def row(self, number: int) -> Iterator[bytes]:
        """One chunk for each dataset."""
        count = len(self.state.shapes or ())
        first = number * count
        stored = os.pread(self._files["ends"].fileno(), 8 * (count + bool(first)), 8 * max(first - 1, 0))
        bounds = [0] * (not first) + [end for (end,) in struct.iter_unpack("<Q", stored)]
        for start, end in itertools.pairwise(bounds):
            yield os.pread(self._files["chunks"].fileno(), end - start, start)
