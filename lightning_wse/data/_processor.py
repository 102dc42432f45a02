"""Model Zoo's map-style reader of tokenized HDF5 files."""

import os
from pathlib import Path

from lightning_wse.data._dataset import TokenDataset
from lightning_wse.data._files import scan
from lightning_wse.data._loader import BatchLoader
from lightning_wse.data._order import SampleOrder


class GptHDF5MapDataProcessor:
    """Describes batches of `input_ids`, `attention_mask` and `labels`. No file is touched before `create_dataloader`.

    Args:
        data_dir: A folder, or several. Every `*.h5` directly inside is read, in order of path.
        batch_size: Samples in a batch, over all ranks.
        max_sequence_length: Tokens in a sample. The corpus layout needs it; the sample layout has its own.
        shuffle: Whether each epoch has a random order.
        shuffle_seed: Epoch e is shuffled with this seed plus e.
        drop_last: Whether an epoch's remainder opens the next epoch's first batch. If not, it is a short batch.
        num_workers: Processes that read ahead. They never change the order.
        prefetch_factor: Batches that each worker reads ahead.
        persistent_workers: Whether workers live on between epochs.
    """

    def __init__(
        self,
        *,
        data_dir: str | os.PathLike | list[str | os.PathLike],
        batch_size: int,
        max_sequence_length: int | None = None,
        shuffle: bool = False,
        shuffle_seed: int = 0,
        drop_last: bool = True,
        num_workers: int = 0,
        prefetch_factor: int = 10,
        persistent_workers: bool = True,
    ) -> None:
        folders = [data_dir] if isinstance(data_dir, str | os.PathLike) else data_dir
        if not folders:
            raise ValueError("data_dir is an empty list. Name at least one folder of .h5 files.")
        check_at_least(1, batch_size=batch_size, prefetch_factor=prefetch_factor)
        check_at_least(0, num_workers=num_workers, shuffle_seed=shuffle_seed)
        if max_sequence_length is not None:
            check_at_least(1, max_sequence_length=max_sequence_length)
        self._folders = [Path(os.path.abspath(os.path.expanduser(folder))) for folder in folders]
        self._batch_size = batch_size
        self._max_sequence_length = max_sequence_length
        self._shuffle = shuffle
        self._shuffle_seed = shuffle_seed
        self._drop_last = drop_last
        self._num_workers = num_workers
        self._prefetch_factor = prefetch_factor
        self._persistent_workers = persistent_workers

    def create_dataloader(self, *, rewind: bool = False) -> BatchLoader:
        """Checks every file and returns an iterable of batches, with `len`, `state_dict` and `load_state_dict`.

        Args:
            rewind: Start every pass at the beginning, as evaluation needs. Otherwise each pass carries on.
        """
        dataset = TokenDataset(scan(self._folders), self._max_sequence_length)
        order = SampleOrder(
            samples=len(dataset),
            batch_size=self._batch_size,
            shuffle=self._shuffle,
            seed=self._shuffle_seed,
            drop_last=self._drop_last,
        )
        if not order.batches_per_epoch:
            remedy = "Lower batch_size, or set drop_last to false" if order.samples else "Add data"
            raise ValueError(
                f"{', '.join(map(str, self._folders))} holds {order.samples} samples of {dataset.sequence_length} "
                f"tokens, too few for one batch of {self._batch_size}. {remedy}."
            )
        return BatchLoader(
            dataset,
            order,
            rewind=rewind,
            num_workers=self._num_workers,
            prefetch_factor=self._prefetch_factor if self._num_workers else None,
            persistent_workers=self._persistent_workers and self._num_workers > 0,
        )


def check_at_least(least: int, **values: object) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
