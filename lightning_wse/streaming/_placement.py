"""Chooses the tier for a run, and refuses one that cannot fit."""

import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from torch import Tensor

from lightning_wse.streaming import _machine
from lightning_wse.streaming._footprint import Footprint
from lightning_wse.streaming._sizes import GIB, format_size
from lightning_wse.streaming._store import Store, lack_of_room
from lightning_wse.streaming._tensors import is_plain
from lightning_wse.streaming.swarmx._groups import Group

Tier = Literal["auto", "host", "disk"]

# "auto" leaves the rest of the memory to activations and data loading.
_AUTO_HOST_SHARE = 0.75
_SMALL_MODEL, _SMALL_SHARE = GIB, 1 / 32


@dataclasses.dataclass(frozen=True)
class Placement:
    folder: Path | None  # None in host memory.
    needed: Footprint
    available: int


def prefers_host(needed: int, memory: int, host_cap: int | None) -> bool:
    return needed <= memory * _AUTO_HOST_SHARE and (host_cap is None or needed <= host_cap)


def most_built_in_memory(memory: int, folder: Path | None, host_cap: int | None, ranks: int) -> int:
    """Under "auto", a model that grows past this waits on disk, since a run that needs the disk should stay small."""
    most = min(memory // 2 // ranks, host_cap or memory)
    early = max(_SMALL_MODEL, int(memory * _SMALL_SHARE) // ranks)
    return early if early < most and folder and _machine.has_disk_for(most * ranks, folder) else most


def place(
    store: Store, tier: Tier, parameters: Sequence[Tensor], own: Footprint, host_cap: int | None, node: Group
) -> Placement:
    """Put the store on its tier, with room for ``own``. Under "auto", more than ``host_cap`` bytes go to disk.

    The ranks of a node draw on the same memory and disk, so they decide together.
    """
    needed = Footprint.of_node(node.gather(own))
    held = sum(node.gather((0 if store.on_disk else store.used) + _on_heap(parameters)))
    memory = min(node.gather(_machine.available_memory())) + held
    fits = prefers_host(needed.total, memory, host_cap)
    needs = f"this run needs {needed}" + (f" for the {node.size} ranks of this node" if node.size > 1 else "")
    if tier == "host" or (tier == "auto" and fits and not any(node.gather(store.stays_on_disk))):
        if needed.total > memory:
            raise lack_of_room(f"{needs}, but only {format_size(memory)} is available", None)
        store.move_to_host()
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
    held = sum(node.gather(store.size if store.on_disk else 0))
    disk = min(node.gather(_machine.available_disk(store.folder))) + held
    if needed.total > disk:
        problem = f"{needs}, but only {format_size(disk)} is available"
        if tier == "auto":
            problem += f" (and {format_size(memory)} of host memory)"
        raise lack_of_room(problem, store.folder)
    store.move_to_disk()
    store.reserve(own.total)
    store.stays_on_disk = True
    return Placement(store.folder, needed, disk)


def _on_heap(parameters: Sequence[Tensor]) -> int:
    """The memory that moving these weights into the store gives back."""
    storages = {parameter.untyped_storage() for parameter in parameters if parameter.is_cpu and is_plain(parameter)}
    return sum(storage.nbytes() for storage in storages if storage.resizable())
