"""The LightningDataModule for data processors."""

from lightning.pytorch import LightningDataModule

from lightning_wse.data._loader import BatchLoader
from lightning_wse.data._processor import GptHDF5MapDataProcessor

_SPLIT_OF_STAGE = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


class HDF5DataModule(LightningDataModule):
    """One processor for each split. Training carries on from epoch to epoch; the others always start over.

    Args:
        train: Data for `fit`.
        val: Data for `validate`, and for validation during `fit`, which is skipped without it.
        test: Data for `test`.
        predict: Data for `predict`.
    """

    def __init__(
        self,
        *,
        train: GptHDF5MapDataProcessor | None = None,
        val: GptHDF5MapDataProcessor | None = None,
        test: GptHDF5MapDataProcessor | None = None,
        predict: GptHDF5MapDataProcessor | None = None,
    ) -> None:
        super().__init__()
        self._processors = {"train": train, "val": val, "test": test, "predict": predict}
        self._loaders: dict[str, BatchLoader] = {}

    def setup(self, stage: str) -> None:
        # Opened now, so that a bad validation file does not wait for hours of training to show itself.
        self._loaders.clear()
        self._loader(_SPLIT_OF_STAGE[stage])
        if stage == "fit":
            self.val_dataloader()

    def teardown(self, stage: str) -> None:
        self._loaders.clear()

    def train_dataloader(self) -> BatchLoader:
        return self._loader("train")

    def val_dataloader(self) -> BatchLoader | list[BatchLoader]:
        return [] if self._processors["val"] is None else self._loader("val")

    def test_dataloader(self) -> BatchLoader:
        return self._loader("test")

    def predict_dataloader(self) -> BatchLoader:
        return self._loader("predict")

    def _loader(self, split: str) -> BatchLoader:
        # Kept, so that training holds its place when Lightning asks for the loader again.
        if split not in self._loaders:
            processor = self._processors[split]
            if processor is None:
                raise ValueError(f"{type(self).__name__} has no {split} data. Give it a processor as `{split}`.")
            self._loaders[split] = processor.create_dataloader(rewind=split != "train")
        return self._loaders[split]
