"""Keeps two live runs out of one folder."""

import contextlib
import fcntl
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path

_NAME = ".lightning-wse.lock"
_holders: dict[Path, int] = {}


@contextlib.contextmanager
def holding(folder: str | os.PathLike) -> Iterator[None]:
    """Creates ``folder`` and claims it. One thread may nest this. Only global rank 0 should call it.

    The kernel ends a POSIX lock with its process, and no child inherits one, so a killed run leaves nothing to clear.
    """
    folder = Path(folder).resolve()
    if _holders.get(folder) == threading.get_ident():
        yield
        return
    # Checked before the file is opened, since closing any descriptor of it would end this process's lock.
    if folder in _holders:
        raise _refusal(folder, "another thread of this process")
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / _NAME, "a+", encoding="utf-8") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            file.seek(0)
            raise _refusal(folder, file.read(200) or "another process") from None
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}")
        file.flush()
        _holders[folder] = threading.get_ident()
        try:
            yield
        finally:
            del _holders[folder]


def _refusal(folder: Path, holder: str) -> OSError:
    return OSError(f"Another run is using {folder} ({holder}). Wait for it to end, or give this run its own folder.")
