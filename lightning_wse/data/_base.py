"""What every data processor is: samples by number, read in an order that one count can resume."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import default_collate

from lightning_wse._checks import check_at_least, check_switches
from lightning_wse.data._identity import Outline
from lightning_wse.data._loader import BatchLoader
from lightning_wse.data._order import Draw, SampleOrder, bounds_of
from lightning_wse.data._settings import check_same


class Samples:
    """The data of a `DataProcessor`. It goes to the loader's workers, so it must bear being forked and pickled."""

    # Whether a batch has an entry that depends on all its samples. Each rank then reads them all, and keeps its rows.
    needs_whole_batch = False

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")

    def sample(self, index: int, rng: np.random.Generator) -> Any:
        """One sample. All that is random comes from ``rng``, which the place in the run decides.

        Bad data raises ValueError or OSError, with its file and row.
        """
        raise NotImplementedError(f"{type(self).__name__} must define sample.")

    def collate(self, samples: Sequence[Any]) -> Any:
        return default_collate(list(samples))

    def fingerprint(self) -> str | None:
        """Tells other data of the same length from this, wherever the files lie. A checkpoint holds it."""
        return None


class DataProcessor:
    """Describes batches, and touches no file before `create_dataloader`. A subclass defines `open`.

    Args:
        batch_size: Samples in a batch, over all ranks.
        shuffle: Whether each epoch has a random order.
        shuffle_seed: Epoch e is shuffled with this seed plus e. It also seeds masking and augmentation.
        drop_last: Whether an epoch's remainder opens the next epoch's first batch. If not, it is a short batch.
        num_workers: Processes that read ahead. They never change the batches.
        prefetch_factor: Batches that each worker reads ahead.
        persistent_workers: Whether workers live on between epochs.
    """

    # Keys of Model Zoo's files that mean nothing to this class. They are left out, and named in a notice.
    _idle_keys: frozenset[str] = frozenset()
    # False where `open` reads so much that `plan` does without it.
    _opens_quickly = True

    def __init__(
        self,
        *,
        batch_size: int,
        shuffle: bool = False,
        shuffle_seed: int | None = 0,
        drop_last: bool = True,
        num_workers: int = 0,
        prefetch_factor: int | None = 10,
        persistent_workers: bool = True,
    ) -> None:
        check_switches(shuffle=shuffle, drop_last=drop_last)
        check_at_least(1, batch_size=batch_size)
        check_at_least(0, num_workers=num_workers, shuffle_seed=shuffle_seed or 0)
        if num_workers and prefetch_factor is not None:
            check_at_least(1, prefetch_factor=prefetch_factor)
        self._batch_size = batch_size
        self._shuffle = shuffle
        self._shuffle_seed = shuffle_seed or 0
        self._drop_last = drop_last
        # For each setting that was given in vain, where or why it is.
        self._without_effect: dict[str, str] = {}
        self._worker_options = {
            "num_workers": num_workers,
            "prefetch_factor": prefetch_factor if num_workers else None,
            "persistent_workers": persistent_workers and num_workers > 0,
        }

    def open(self) -> Samples:
        """Checks the files, as far as that is quick."""
        raise NotImplementedError(f"{type(self).__name__} must define open.")

    def notices(self) -> list[str]:
        """The names of the settings that were given and have no effect here."""
        return list(self._without_effect)

    def create_dataloader(self, *, rewind: bool = False) -> BatchLoader:
        """Checks the files and returns an iterable of batches, with `len`, `state_dict` and `load_state_dict`.

        Args:
            rewind: Start every pass at the beginning, as evaluation needs. Otherwise each pass carries on.
        """
        for name, where in self._without_effect.items():
            warnings.warn(f"{name} has no effect {where}.", stacklevel=2)
        return self._loader(rewind)

    def _loader(self, rewind: bool) -> BatchLoader:
        samples = self.open()
        order = self._order(len(samples))
        if not order.batches_per_epoch:
            raise ValueError(
                f"The data has {len(samples)} samples, too few for one batch of {self._batch_size}. "
                "Add data, lower batch_size, or set drop_last to false."
            )
        batches, identity = _Batches(samples, order.seed), Outline(order, samples.fingerprint())
        return BatchLoader(batches, order, identity, pad_last=False, rewind=rewind, **self._worker_options)

    def _order(self, samples: int, available: int | None = None) -> SampleOrder:
        shape = {"samples": samples, "batch_size": self._batch_size, "drop_last": self._drop_last}
        return SampleOrder(**shape, shuffle=self._shuffle, seed=self._shuffle_seed, available=available)  # type: ignore[arg-type]

    @classmethod
    def _implied_by(cls, name: str, model: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that a Model Zoo file's `model` section decides, as written. They go over the loader's."""
        return {}

    def _example(self, model: Any) -> Any:
        """For `plan`, with no file: a batch of one sample, whose values do not matter. None if that takes the files."""
        return None

    def _use_length(self, length: int, *, is_default: bool) -> None:
        if not is_default:
            raise ValueError(f"sequence_length: a {type(self).__name__} takes its lengths from its own arguments.")

    def _use_seed(self, seed: int) -> None:
        check_same("seed", "shuffle_seed", self._shuffle_seed or None, seed)
        self._shuffle, self._shuffle_seed = True, seed


class _Batches:
    """Indexed by a draw, it returns the batch, or the error that a DataLoader would bury in a worker's traceback."""

    def __init__(self, samples: Samples, seed: int) -> None:
        self._samples, self._seed = samples, seed

    def __getitem__(self, indices: Sequence[int]) -> Any:
        draw = indices if isinstance(indices, Draw) else Draw(indices, 0)
        own = slice(*bounds_of(len(draw.whole), draw.rank, draw.ranks))
        is_whole = self._samples.needs_whole_batch
        slots = range(len(draw.whole))[slice(None) if is_whole else own]
        try:
            rngs = (np.random.default_rng([self._seed, draw.position + slot]) for slot in slots)
            batch = self._samples.collate([*map(self._samples.sample, (draw.whole[slot] for slot in slots), rngs)])
        except (ValueError, OSError) as error:
            return (ValueError if isinstance(error, ValueError) else OSError)(str(error))
        return apply_to_collection(batch, Tensor, lambda each: each[own] if is_whole and each.dim() else each)
