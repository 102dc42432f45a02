"""The LightningDataModule for data processors."""

from typing import Any, cast

from lightning.pytorch import LightningDataModule

from lightning_wse.data._base import DataProcessor
from lightning_wse.data._loader import BatchLoader
from lightning_wse.data._processor import GptHDF5MapDataProcessor

SPLIT_OF_STAGE = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


class ProcessorDataModule(LightningDataModule):
    """One processor for each split. Training carries on from epoch to epoch; the others always start over.

    Args:
        train: Data for `fit`.
        val: Data for `validate`, and for validation during `fit`, which is skipped without it. One or several.
        test: Data for `test`.
        predict: Data for `predict`.
    """

    def __init__(
        self,
        *,
        train: DataProcessor | None = None,
        val: DataProcessor | list[DataProcessor] | None = None,
        test: DataProcessor | None = None,
        predict: DataProcessor | None = None,
    ) -> None:
        super().__init__()
        self._processors = {"train": train, "val": val, "test": test, "predict": predict}
        self._loaders: dict[str, Any] = {}

    def check(self, stage: str) -> None:
        """Raises now what opening the files of ``stage`` (fit, validate, test or predict) would raise later."""
        for split in self._splits(stage):
            try:
                self._open(split)
            except FileNotFoundError:
                # A subclass may be about to write them.
                if type(self).prepare_data is LightningDataModule.prepare_data:
                    raise

    def setup(self, stage: str) -> None:
        # Opened now, so that a bad validation file does not wait for hours of training to show itself.
        self._loaders.clear()
        # With no data at all, a validation is for its callbacks.
        for split in self._splits(stage) if stage != "validate" or any(self._processors.values()) else ():
            self._loader(split)

    def teardown(self, stage: str) -> None:
        self._loaders.clear()

    def train_dataloader(self) -> BatchLoader:
        return self._loader("train")

    def val_dataloader(self) -> BatchLoader | list[BatchLoader]:
        return self._loader("val") if self._processors["val"] else []

    def test_dataloader(self) -> BatchLoader:
        return self._loader("test")

    def predict_dataloader(self) -> BatchLoader:
        return self._loader("predict")

    def _use_length(self, length: int, *, is_default: bool) -> None:
        for given in filter(None, self._processors.values()):
            for processor in given if isinstance(given, (list, tuple)) else [given]:
                processor._use_length(length, is_default=is_default)

    def _use_seed(self, seed: int) -> None:
        if isinstance(train := self._processors["train"], DataProcessor):
            train._use_seed(seed)

    def _splits(self, stage: str) -> list[str]:
        if stage not in SPLIT_OF_STAGE:
            raise ValueError(f"stage is {stage!r}, and must be one of {', '.join(SPLIT_OF_STAGE)}.")
        return [SPLIT_OF_STAGE[stage], *["val"] * (stage == "fit" and bool(self._processors["val"]))]

    def _loader(self, split: str) -> Any:
        # Kept, so that training holds its place when Lightning asks for the loader again.
        if split not in self._loaders:
            self._loaders[split] = self._open(split)
        return self._loaders[split]

    def _open(self, split: str) -> BatchLoader | list[BatchLoader]:
        processors = self._processors[split]
        if not processors:
            raise ValueError(f"{type(self).__name__} has no {split} data. Give it a processor as `{split}`.")
        if isinstance(processors, (list, tuple)):
            return [_create(each, f"{split}[{number}]") for number, each in enumerate(processors)]
        return _create(processors, split)


class HDF5DataModule(ProcessorDataModule):
    """The same for tokens. In a recipe, a processor is a `GptHDF5MapDataProcessor` unless it names a subclass.

    Args:
        train: Data for `fit`.
        val: Data for `validate`, and for validation during `fit`, which is skipped without it. One or several.
        test: Data for `test`.
        predict: Data for `predict`.
    """

    def __init__(
        self,
        *,
        train: GptHDF5MapDataProcessor | None = None,
        val: GptHDF5MapDataProcessor | list[GptHDF5MapDataProcessor] | None = None,
        test: GptHDF5MapDataProcessor | None = None,
        predict: GptHDF5MapDataProcessor | None = None,
    ) -> None:
        super().__init__(train=train, val=cast(Any, val), test=test, predict=predict)


def _create(processor: DataProcessor, key: str) -> BatchLoader:
    try:
        return processor.create_dataloader(rewind=key != "train")
    except (OSError, ValueError) as error:
        kind = type(error) if isinstance(error, OSError) else ValueError
        raise kind(f"{key}: {error}") from None
