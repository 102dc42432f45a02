"""Model Zoo's map-style reader of tokenized HDF5 files."""

from collections.abc import Mapping
from typing import Any

from lightning_wse._checks import check_counts, check_switches
from lightning_wse.data._base import DataProcessor
from lightning_wse.data._dataset import Mixture, TokenDataset
from lightning_wse.data._files import TokenFile, check_alike, scan
from lightning_wse.data._identity import Identity
from lightning_wse.data._loader import BatchLoader
from lightning_wse.data._settings import Folders, MixturePart, Transform, check_same, sinks_of, sources_of
from lightning_wse.data._source import Source
from lightning_wse.models._config import DecoderConfig
from lightning_wse.models._registry import DECODERS

# Keys that Model Zoo's loaders accept, and that mean nothing here.
IGNORED = frozenset({"bos_token_id", "fp16_type", "mixed_precision", "pad_token_id", "repeat", "use_worker_cache"})


class GptHDF5MapDataProcessor(DataProcessor):
    """Describes batches of `input_ids`, `attention_mask` and `labels`. No file is touched before `create_dataloader`.

    Args:
        data_dir: A folder, or several. Every `*.h5` directly inside is read. Give either this or `mixture`.
        batch_size: Samples in a batch, over all ranks.
        mixture: Sources to draw from, each with `data_dir`, `weight` and optionally `data_subset`.
        sort_files: Whether files are read in order of full path. If not, folder by folder as they are listed.
        max_sequence_length: Tokens in a sample. The corpus layout needs it; the sample layout has its own.
        data_subset: The fractions of the samples to use, such as "0.0-0.5,0.75-1.0".
        shuffle: Whether each epoch has a random order.
        shuffle_seed: Epoch e is shuffled with this seed plus e. It also interleaves an unshuffled mixture.
        num_samples: The length of an epoch. With `shuffle` it may exceed the data, which then repeats.
        drop_last: Whether an epoch's remainder opens the next epoch's first batch. If not, it is a short batch.
        pad_last: Whether a short batch is filled up with samples whose loss mask is 0.
        use_vsl: Whether batches also hold `attention_span` and `position_ids`, which keep packed documents apart.
        data_transforms: Changes to each sample, in order. The one kind is `add_sink_tokens`.
        vocab_size: If given, a token id or a label outside it is an error.
        num_workers: Processes that read ahead. They never change the order.
        prefetch_factor: Batches that each worker reads ahead.
        persistent_workers: Whether workers live on between epochs.
        use_worker_cache: Only a Cerebras cluster has that cache, so true gives a warning.
    """

    _opens_quickly = True
    # For the corpus layout, where max_sequence_length is not given.
    _default_length: int | None = None

    def __init__(
        self,
        *,
        data_dir: Folders | None = None,
        batch_size: int,
        mixture: list[MixturePart] | None = None,
        sort_files: bool = True,
        max_sequence_length: int | None = None,
        data_subset: str | None = None,
        shuffle: bool = False,
        shuffle_seed: int = 0,
        num_samples: int | None = None,
        drop_last: bool = True,
        pad_last: bool = False,
        use_vsl: bool = False,
        data_transforms: list[Transform] | Transform | None = None,
        vocab_size: int | None = None,
        num_workers: int = 0,
        prefetch_factor: int | None = 10,
        persistent_workers: bool = True,
        use_worker_cache: bool = False,
    ) -> None:
        self._sources = sources_of(data_dir, mixture, data_subset)
        super().__init__(
            batch_size=batch_size,
            shuffle=shuffle,
            shuffle_seed=shuffle_seed,
            drop_last=drop_last,
            num_workers=num_workers,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
        )
        check_switches(sort_files=sort_files, pad_last=pad_last, use_vsl=use_vsl)
        check_counts(1, max_sequence_length=max_sequence_length, num_samples=num_samples, vocab_size=vocab_size)
        self._sinks = sinks_of(data_transforms or [], vocab_size)
        if self._sinks and use_vsl:
            raise ValueError("data_transforms would shift the documents that use_vsl marks. Leave one of the two out.")
        self._sort_files = sort_files
        self._max_sequence_length = max_sequence_length
        self._num_samples = num_samples
        self._pad_last = pad_last
        self._use_vsl = use_vsl
        self._vocab_size = vocab_size
        self._without_effect = {"use_worker_cache": "outside a Cerebras cluster"} if use_worker_cache else {}

    @classmethod
    def _implied_by(cls, name: str, model: Mapping[str, Any]) -> dict[str, Any]:
        """With the model's vocabulary, a token beyond it is traced to its file."""
        size = model.get("vocab_size", DecoderConfig.vocab_size) if name in DECODERS else None
        return {"vocab_size": size} if isinstance(size, int) and size > 0 else {}

    def _loader(self, rewind: bool) -> BatchLoader:
        mixture = self._open()
        order = self._order(self._num_samples or len(mixture), self._num_samples and len(mixture))
        folders = self._where()
        if order.samples > len(mixture) and not self._shuffle:
            raise ValueError(
                f"num_samples is {order.samples}, but {folders} holds {len(mixture)} samples. "
                "Lower it, or set shuffle to true to repeat the data."
            )
        if not order.batches_per_epoch:
            raise ValueError(
                f"An epoch of {folders} has {order.samples} samples of {mixture.sources[0].sequence_length} tokens, "
                f"too few for one batch of {self._batch_size}. Lower batch_size, or set drop_last to false."
            )
        dataset = TokenDataset(mixture, self._use_vsl, self._sinks)
        identity = Identity(self._sources, mixture, order, self._sort_files)
        return BatchLoader(dataset, order, identity, pad_last=self._pad_last, rewind=rewind, **self._worker_options)

    def _planned_length(self) -> int | None:
        """Of a sample, as far as that is known without the files."""
        return self._max_sequence_length

    def _use_length(self, length: int, *, is_default: bool) -> None:
        """A default is only for data that has no length of its own."""
        if is_default:
            self._default_length = length
        else:
            check_same("sequence_length", "max_sequence_length", self._max_sequence_length, length)
            self._max_sequence_length = length

    def _where(self) -> str:
        return ", ".join(str(folder) for source in self._sources for folder in source.folders)

    def _row_order(self, file: TokenFile) -> list[int] | None:
        """Where each row of a sample is stored, unless they are in the usual order."""
        return None

    def _open(self) -> Mixture:
        sources = []
        for folders, subset, _, key in self._sources:
            files = scan(folders, self._sort_files, key)
            length = self._max_sequence_length or (self._default_length if len(files[0].shape) == 1 else None)
            source = Source(files, subset, length, self._vocab_size, self._row_order(files[0]))
            if not len(source):
                remedy = "Add data" if subset == ((0, 1),) else "Add data, or widen data_subset"
                raise ValueError(f"{key} {', '.join(map(str, folders))} gives 0 samples. {remedy}.")
            sources.append(source)
        check_alike([source.first_file for source in sources])
        weights = [source.weight for source in self._sources]
        return Mixture(sources, weights, None if self._shuffle else self._shuffle_seed)
