"""Linux's memory calls. Python's ``mmap`` cannot map at an address, and holds the GIL while it waits for a disk."""

import ctypes
import enum
import errno
import functools
import mmap
import os
from ctypes import c_char_p, c_int, c_long, c_size_t, c_void_p
from typing import Literal

PAGE = mmap.PAGESIZE
_MAP_FIXED = 0x10
MAP_NORESERVE = 0x4000
_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2

Writes = Literal["shared", "private", "none"]


class Advice(enum.IntEnum):
    NORMAL = 0
    RANDOM = 1
    DONTNEED = 4
    REMOVE = 9
    HUGEPAGE = 14
    NOHUGEPAGE = 15
    PAGEOUT = 21
    POPULATE_READ = 22
    POPULATE_WRITE = 23


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
    libc.mmap.restype = c_long
    libc.mremap.argtypes = [c_void_p, c_size_t, c_size_t, c_int, c_void_p]
    libc.mremap.restype = c_long
    libc.munmap.argtypes = [c_void_p, c_size_t]
    libc.madvise.argtypes = [c_void_p, c_size_t, c_int]
    libc.mincore.argtypes = [c_void_p, c_size_t, c_char_p]
    return libc


def _last_error() -> OSError:
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))


def map_memory(size: int, alignment: int) -> int:
    """Map private memory at an address that is a multiple of ``alignment``."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    # Inaccessible at first, so that the kernel does not count as memory a range that is meant for a file.
    address: int = _libc().mmap(None, size + alignment, 0, flags, -1, 0)
    if address == -1:
        raise _last_error()
    lead = -address % alignment
    if lead:
        unmap(address, lead)
    unmap(address + lead + size, alignment - lead)
    return address + lead


def back(address: int, size: int, descriptor: int | None, writes: Writes = "shared") -> None:
    """Put a file, or else fresh private memory, behind a range from ``map_memory``."""
    flags = mmap.MAP_PRIVATE | MAP_NORESERVE if writes == "private" else mmap.MAP_SHARED
    if descriptor is None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    access = mmap.PROT_READ if writes == "none" else mmap.PROT_READ | mmap.PROT_WRITE
    if _libc().mmap(address, size, access, flags | _MAP_FIXED, -1 if descriptor is None else descriptor, 0) == -1:
        raise _last_error()


def move(address: int, size: int, target: int) -> None:
    """Put the pages of one mapping in the place of another."""
    if _libc().mremap(address, size, size, _MREMAP_MAYMOVE | _MREMAP_FIXED, target) == -1:
        raise _last_error()


def unmap(address: int, size: int) -> None:
    _libc().munmap(address, size)


def advise(address: int, size: int, advice: Advice) -> None:
    """Call ``madvise``. Advice that this kernel lacks is skipped, which costs only time."""
    if _libc().madvise(address, size, advice) and ctypes.get_errno() != errno.EINVAL:
        raise _last_error()


def is_cached(address: int) -> bool:
    """Whether the page at ``address`` can be read without waiting for the disk."""
    flag = ctypes.create_string_buffer(1)
    return _libc().mincore(address - address % PAGE, PAGE, flag) == 0 and bool(flag.raw[0] & 1)


def trim_heap() -> None:
    # musl has no malloc_trim, and returns freed memory by itself.
    if hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)


def resident_memory() -> tuple[int, int]:
    """This process's resident bytes: those of its own, and those of mapped files."""
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, mapped = (int(field) * PAGE for field in file.read().split()[:3])
    return resident - mapped, mapped
