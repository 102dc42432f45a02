"""Batches from raw text, or from tokens in Model Zoo's HDF5 layouts."""

from lightning_wse.data._data_module import HDF5DataModule
from lightning_wse.data._input import DataLoader
from lightning_wse.data._processor import GptHDF5MapDataProcessor
from lightning_wse.data._pydoc import PydocDataModule
from lightning_wse.data._raw_processor import RawDatasetProcessor
from lightning_wse.data._schedule import ScheduledBatchSampler, ScheduleStep
from lightning_wse.data._scheduled_module import ScheduledDataModule
from lightning_wse.data._streaming_processor import GptHDF5DataProcessor

__all__ = [
    "DataLoader",
    "GptHDF5DataProcessor",
    "GptHDF5MapDataProcessor",
    "HDF5DataModule",
    "PydocDataModule",
    "RawDatasetProcessor",
    "ScheduleStep",
    "ScheduledBatchSampler",
    "ScheduledDataModule",
]
