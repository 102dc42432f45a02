"""Model Zoo's streaming reader of tokenized HDF5 files, served by the map-style one."""

import os

from lightning_wse._checks import check_at_least
from lightning_wse.data._dataset import ROWS
from lightning_wse.data._files import PARAMS, TokenFile, read_params
from lightning_wse.data._processor import GptHDF5MapDataProcessor
from lightning_wse.data._settings import Folders


class GptHDF5DataProcessor(GptHDF5MapDataProcessor):
    """The batches of `GptHDF5MapDataProcessor`, from the streaming processor's keys: a full shuffle, an exact resume.

    Args:
        data_dir: A folder, or several. For a single one, `features` in its `data_params.json` names the rows.
        batch_size: Samples in a batch, over all ranks.
        shuffle: Whether each epoch has a random order.
        shuffle_seed: Epoch e is shuffled with this seed plus e. None counts as 0.
        shuffle_buffer: Has no effect, since all samples are shuffled, so a value gives a warning.
        max_sequence_length: If given, it must be the length of the samples.
        drop_last: Whether an epoch's remainder opens the next epoch's first batch. If not, it is a short batch.
        use_vsl: Whether batches also hold `attention_span` and `position_ids`, which keep packed documents apart.
        vocab_size: If given, a token id or a label outside it is an error.
        num_workers: Processes that read ahead. They never change the order.
        prefetch_factor: Batches that each worker reads ahead.
        persistent_workers: Whether workers live on between epochs.
        use_worker_cache: Only a Cerebras cluster has that cache, so true gives a warning.
    """

    def __init__(
        self,
        *,
        data_dir: Folders,
        batch_size: int,
        shuffle: bool,
        shuffle_seed: int | None = None,
        shuffle_buffer: int | None = None,
        max_sequence_length: int | None = None,
        drop_last: bool = True,
        use_vsl: bool = False,
        vocab_size: int | None = None,
        num_workers: int = 0,
        prefetch_factor: int | None = 10,
        persistent_workers: bool = True,
        use_worker_cache: bool = False,
    ) -> None:
        if data_dir is None:
            raise ValueError("data_dir is None. Name at least one folder of .h5 files.")
        super().__init__(
            data_dir=data_dir,
            batch_size=batch_size,
            shuffle=shuffle,
            shuffle_seed=0 if shuffle_seed is None else shuffle_seed,
            max_sequence_length=max_sequence_length,
            drop_last=drop_last,
            use_vsl=use_vsl,
            vocab_size=vocab_size,
            num_workers=num_workers,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            use_worker_cache=use_worker_cache,
        )
        if shuffle_buffer is not None:
            check_at_least(0, shuffle_buffer=shuffle_buffer)
            self._without_effect["shuffle_buffer"] = "here, where all samples are shuffled and not a buffer of them"
        self._reads_features = isinstance(data_dir, (str, os.PathLike))

    def _row_order(self, file: TokenFile) -> list[int] | None:
        if not self._reads_features or len(file.shape) == 1:
            return None
        path, features = file.path.parent / PARAMS, read_params(file.path.parent).get("features")
        if features is None:
            return None
        rows = ROWS[: file.shape[1]]
        if not isinstance(features, list) or sorted(map(str, features)) != sorted(rows):
            raise ValueError(
                f"features in {path} is {str(features)[:200]}, but the {len(rows)} rows of {file.path.name} must be "
                f"{', '.join(rows)}, in any order. Correct it, or name data that was prepared for a decoder."
            )
        return [features.index(name) for name in rows]
