"""How much memory and disk this process may use."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from lightning_wse.streaming._errors import MemoryXError

# Mount point, limit file, usage file, and the entries of memory.stat that count as reclaimable.
_CGROUP_V2 = ("/sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file"))
_CGROUP_V1 = (
    "/sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def available_memory() -> int:
    """Bytes that can be allocated now, within the machine's, the container's and the process's limits."""
    room = [psutil.virtual_memory().available, *_room_in_cgroups()]
    process = psutil.Process()
    limit, _ = process.rlimit(psutil.RLIMIT_DATA)
    if limit != psutil.RLIM_INFINITY:
        room.append(limit - process.memory_info().data)
    return max(0, min(room))


def _room_in_cgroups() -> Iterator[int]:
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, reclaimable = _CGROUP_V1 if controllers else _CGROUP_V2
        for level in (Path(group), *Path(group).parents):
            folder = Path(mount, level.relative_to("/"))
            try:
                stat = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
            except (OSError, ValueError):
                continue  # No limit at this level.
            yield room + sum(int(stat.get(name, 0)) for name in reclaimable)


def available_disk(folder: Path) -> int:
    return shutil.disk_usage(folder).free


def has_disk_for(nbytes: int, folder: Path) -> bool:
    return os.access(folder, os.W_OK) and not is_in_memory(folder) and available_disk(folder) >= nbytes


def is_in_memory(folder: Path) -> bool:
    """Whether files in ``folder`` take up RAM."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    # Of two mounts at one place, the later hides the earlier.
    mounts.sort(key=lambda mount: len(mount.mountpoint))
    return bool(mounts) and mounts[-1].fstype in ("tmpfs", "ramfs", "devtmpfs")


def default_folder() -> Path:
    folder = Path(tempfile.gettempdir()).resolve()
    return Path("/var/tmp") if is_in_memory(folder) else folder


def prepare_folder(folder: Path) -> None:
    """Create ``folder`` if need be, and prove that scratch files can be made in it."""
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise MemoryXError(
            f"MemoryX cannot write in {str(folder)!r}: {reason}. Set memoryx_dir to a writable folder on a local disk."
        ) from None
