"""Files and folders that appear whole or not at all."""

import contextlib
import errno
import os
import re
import shutil
import socket
import stat
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import psutil

_PARTIAL = re.compile(r"\.wse-([0-9a-f]{8})-(\d{1,9})-.*\.partial")
# A live writer touches its file far more often than this.
_ABANDONED_AFTER_SECONDS = 6 * 3600


@contextlib.contextmanager
def atomic_write(path: Path, *, follow_link: bool = True) -> Iterator[BinaryIO]:
    """Replace ``path`` with what the block writes, durably. Of writers that race, the last to finish wins whole."""
    if follow_link:
        path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        # Renaming would put a file in the place of a device or a pipe.
        with path.open("wb") as device:
            yield device
        return
    changed_folders = {path.parent, *(folder.parent for folder in path.parents if not folder.exists())}
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path.parent)
    partial = path.with_name(partial_name())
    try:
        unnamed = _has_unnamed_files(partial)
        with _open_unnamed(path.parent) if unnamed else partial.open("x+b") as file:
            _inherit_permissions(file, path)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed:
                _give_name(file, partial)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    for folder in changed_folders:
        _sync_folder(folder)


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Replace ``path`` with the folder that the block fills."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for left in path.parent.glob(".wse-*.partial"):
        with contextlib.suppress(OSError):
            if left.is_dir() and is_abandoned(left.name, lambda: _last_change(left)):  # noqa: B023
                shutil.rmtree(left)
    new, old = path.with_name(partial_name()), path.with_name(partial_name())
    new.mkdir()
    try:
        yield new
        for each in (*new.rglob("*"), new):
            _sync_folder(each)
        if path.exists():
            path.rename(old)
        new.rename(path)
        _sync_folder(path.parent)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        for each in (new, old):
            shutil.rmtree(each, ignore_errors=True)


def atomic_link(link: Path, target: Path) -> None:
    """Point a symbolic link at ``target``, with no moment at which it is missing."""
    partial = link.with_name(partial_name())
    partial.symlink_to(os.path.relpath(target, link.parent))
    partial.replace(link)
    _sync_folder(link.parent)


def partial_name() -> str:
    """It tells who writes the file. It leaves out the final name, by which Lightning would find a checkpoint."""
    return f".wse-{_machine()}-{os.getpid()}-{uuid.uuid4().hex}.partial"


def is_abandoned(name: str, modified: Callable[[], float]) -> bool:
    """Whether ``name`` is a partial file whose writer has died."""
    match = _PARTIAL.fullmatch(name)
    if match is None:
        return False
    if match[1] == _machine() and not psutil.pid_exists(int(match[2])):
        return True
    return time.time() - modified() > _ABANDONED_AFTER_SECONDS


def _machine() -> str:
    """The same for processes that can see each other's ids."""
    namespace = Path("/proc/self/ns/pid")
    identity = f"{socket.gethostname()} {namespace.stat().st_ino if namespace.exists() else ''}"
    return f"{zlib.crc32(identity.encode()):08x}"


def _remove_abandoned(folder: Path) -> None:
    for partial in folder.glob(".wse-*.partial"):
        with contextlib.suppress(OSError):
            if is_abandoned(partial.name, lambda: partial.lstat().st_mtime):  # noqa: B023
                partial.unlink()


def _last_change(folder: Path) -> float:
    return max(each.lstat().st_mtime for each in (folder, *folder.iterdir()))


def _has_unnamed_files(partial: Path) -> bool:
    """The kernel frees a file with no name however its writer ends. NFS and some sandboxes have none."""
    try:
        with _open_unnamed(partial.parent) as file:
            _give_name(file, partial)
    except (OSError, AttributeError):
        return False
    partial.unlink()
    return True


def _open_unnamed(folder: Path) -> BinaryIO:
    return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "w+b")


def _give_name(file: BinaryIO, name: Path) -> None:
    # The descriptor has no say in an absolute path, but only with one does Python ask to follow the link.
    os.link(f"/proc/self/fd/{file.fileno()}", name, src_dir_fd=file.fileno())


def _inherit_permissions(file: BinaryIO, path: Path) -> None:
    # There may be no earlier file, and some file systems have no owners or modes.
    with contextlib.suppress(OSError):
        earlier = path.stat()
        os.fchmod(file.fileno(), stat.S_IMODE(earlier.st_mode))
        os.fchown(file.fileno(), -1, earlier.st_gid)
        os.fchown(file.fileno(), earlier.st_uid, -1)


def _sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Not every folder can be read, and not every file system can sync one.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
