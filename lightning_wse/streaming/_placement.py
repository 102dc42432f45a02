"""Chooses the tier for a run, and refuses one that cannot fit."""

import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from torch import Tensor

from lightning_wse.streaming import _machine
from lightning_wse.streaming._footprint import Footprint
from lightning_wse.streaming._sizes import format_size
from lightning_wse.streaming._store import Store, lack_of_room
from lightning_wse.streaming._tensors import is_plain

Tier = Literal["auto", "host", "disk"]

# "auto" leaves the rest of the memory to activations and data loading.
_AUTO_HOST_SHARE = 0.75


@dataclasses.dataclass(frozen=True)
class Placement:
    folder: Path | None  # None in host memory.
    needed: Footprint
    available: int


def place(store: Store, tier: Tier, parameters: Sequence[Tensor], needed: Footprint, host_cap: int | None) -> Placement:
    """Put the store on its tier, with room for ``needed``. Under "auto", more than ``host_cap`` bytes go to disk."""
    memory = _machine.available_memory() + (0 if store.on_disk else store.used) + _on_heap(parameters)
    fits = needed.total <= memory * _AUTO_HOST_SHARE and (host_cap is None or needed.total <= host_cap)
    if tier == "host" or (tier == "auto" and fits and not store.on_disk):
        if needed.total > memory:
            raise lack_of_room(f"this run needs {needed}, but only {format_size(memory)} is available", None)
        store.take_over(parameters)
        return Placement(None, needed, memory)

    _machine.prepare_folder(store.folder)
    if _machine.is_in_memory(store.folder):
        warnings.warn(
            f"{str(store.folder)!r} is a file system in memory, so the disk tier saves no RAM there. "
            "Set memoryx_dir to a folder on a real disk.",
            stacklevel=2,
        )
    if not store.size:
        store.move_to_disk()
    if store.on_disk:
        store.take_over(parameters)
    disk = _machine.available_disk(store.folder) + (store.size if store.on_disk else 0)
    if needed.total > disk:
        problem = f"this run needs {needed}, but only {format_size(disk)} is available"
        if tier == "auto":
            problem += f" (and {format_size(memory)} of host memory)"
        raise lack_of_room(problem, store.folder)
    store.move_to_disk()
    store.reserve(needed.total)
    return Placement(store.folder, needed, disk)


def _on_heap(parameters: Sequence[Tensor]) -> int:
    """The memory that moving these weights into the store gives back."""
    storages = {parameter.untyped_storage() for parameter in parameters if parameter.is_cpu and is_plain(parameter)}
    return sum(storage.nbytes() for storage in storages if storage.resizable())
