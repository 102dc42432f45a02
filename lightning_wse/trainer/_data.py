"""Reads a user's loaders in Model Zoo's way: training never runs out, and each validation starts at the beginning."""

import copy
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import DistributedSampler

from lightning_wse.data._input import DataLoader
from lightning_wse.data._loader import BatchLoader
from lightning_wse.plugin._lightning.plain import plain
from lightning_wse.plugin._position._loader import Position

Place = dict[str, Any]


class Feed:
    """What Lightning iterates. It has a length, since Lightning would otherwise read one batch ahead."""

    def __init__(self, batches: Callable[[], Iterator[Any]], length: int) -> None:
        self._batches, self._length = batches, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self._batches()


class _Remade:
    """A generator is spent after one pass, and its function makes another."""

    def __init__(self, given: DataLoader) -> None:
        self._given = given

    def __iter__(self) -> Iterator[Any]:
        return iter(self._given._create())


class TrainingData:
    """A loader's batches without end, with the random state and the place in the data that go with them."""

    def __init__(self, given: Any, device: torch.device) -> None:
        self.loader = opened(given)
        self.length = sized_len(self.loader)
        self.source = getattr(self.loader, "dataset", given)
        self._device = device
        self._position = Position(self.loader)
        self._passes = 0
        self._pass: Iterator[Any] | None = None

    def close(self) -> None:
        self._pass = None
        self._position.close()

    def state(self) -> Any:
        """The `dataloader` entry of a checkpoint: the loader's own state if it has one."""
        if self._position.stateful:
            return copy.deepcopy(self.loader.state_dict())
        return {"wse_batches": self.length, "wse_samples": sized_len(getattr(self.loader, "dataset", None))}

    def place(self) -> Place:
        """This rank's part of a checkpoint."""
        random = self._position.generators.states()
        if self._device.type == "cuda":
            random["cuda"] = torch.cuda.get_rng_state(self._device).numpy().tobytes()
        followed = self._pass is not None and not self._position.stateful
        return plain({"random": random, "passes": self._passes, "mark": self._position.mark() if followed else None})

    def seek(self, state: Any, place: Place, source: Any) -> bool:
        """Returns False if the state is that of other data, which then starts at its beginning."""
        if self._position.stateful:
            foreign = isinstance(state, dict) and "wse_batches" in state
            if foreign or (isinstance(self.loader, BatchLoader) and not self.loader._continues(state)):
                return False
            self.loader.load_state_dict(copy.deepcopy(state))
        elif not self._looks_like(state) or not (source is None or source is self.source):
            return False
        elif place.get("mark"):
            self._passes = place["passes"] - 1
            self._position.seek(place["mark"])
            self._begin_pass()
        return True

    def _looks_like(self, state: Any) -> bool:
        return isinstance(state, dict) and "wse_batches" in state and self.state() | state == self.state()

    def restore_random(self, place: Place) -> None:
        self._position.generators.restore(place["random"])
        if self._device.type == "cuda" and "cuda" in place["random"]:
            state = torch.frombuffer(bytearray(place["random"]["cuda"]), dtype=torch.uint8)
            torch.cuda.set_rng_state(state, self._device)

    def _begin_pass(self) -> None:
        if isinstance(sampler := getattr(self.loader, "sampler", None), DistributedSampler):
            sampler.set_epoch(self._passes)
        self._passes += 1
        self._pass = iter(self.loader if self._position.stateful else self._position)

    def take(self) -> Any:
        # A restored pass may have nothing left, so only the second empty one in a row shows a fault.
        for _ in range(3):
            for batch in self._pass or ():
                return _share(self.loader, batch)
            self._begin_pass()
        raise ValueError("The training loader gives no batch. It is empty, or cannot be read more than once.")


def validation_batches(given: Any, count: int | None) -> Iterator[Any]:
    """One pass, or ``count`` batches."""
    loader = opened(given)
    if isinstance(given, DataLoader) and not isinstance(loader, BatchLoader):
        loader = opened(given._create())
    if isinstance(loader, BatchLoader):
        batches: Iterable[Any] = itertools.islice(loader._from_the_start(), count or len(loader))
    else:
        batches = itertools.islice(_passes(loader, repeat=count is not None), count)
    return (_share(loader, batch) for batch in batches)


def _passes(loader: Any, *, repeat: bool) -> Iterator[Any]:
    while True:
        empty = True
        for batch in loader:
            empty = False
            yield batch
        if empty:
            raise ValueError("A validation loader gives no batch. It is empty, or cannot be read more than once.")
        if not repeat:
            return


def opened(given: Any) -> Any:
    """The real loader. Opening it checks its files."""
    loader = given.dataloader if isinstance(given, DataLoader) else given
    loader = loader.create_dataloader() if hasattr(loader, "create_dataloader") else loader
    if isinstance(given, DataLoader) and isinstance(loader, Generator):
        return _Remade(given)
    if not isinstance(loader, Iterable):
        raise TypeError(f"{given!r} is not a loader. Give a DataLoader, a data processor or any iterable of batches.")
    return loader


def _share(loader: Any, batch: Any) -> Any:
    """A batch is global. Unless the loader has split it, each rank takes its part."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()) or isinstance(loader, BatchLoader):
        return batch
    if isinstance(getattr(loader, "sampler", None), DistributedSampler):
        return batch
    ranks = distributed.get_world_size()

    def part(tensor: Tensor) -> Tensor:
        if tensor.dim() and len(tensor) % ranks:
            raise ValueError(f"A batch is global, and {ranks} ranks cannot share its {len(tensor)} samples equally.")
        return tensor.chunk(ranks)[distributed.get_rank()] if tensor.dim() else tensor

    return apply_to_collection(batch, Tensor, part)


def loaders_in(value: Any) -> list[Any]:
    """A list holds loaders, unless its items are batches."""
    items = as_list(value)
    return [value] if any(map(_is_batch, items)) else items


def _is_batch(item: Any) -> bool:
    """torch collates a sample's parts into a list."""
    is_collated = isinstance(item, list) and any(isinstance(each, torch.Tensor) for each in item)
    return is_collated or isinstance(item, (Mapping, tuple, torch.Tensor))


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]
