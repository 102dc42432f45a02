"""Batches from raw text, or from tokens in Model Zoo's HDF5 layouts."""

from lightning_wse.data._base import DataProcessor, Samples
from lightning_wse.data._data_module import HDF5DataModule, ProcessorDataModule
from lightning_wse.data._input import DataLoader
from lightning_wse.data._processor import GptHDF5MapDataProcessor
from lightning_wse.data._pydoc import PydocDataModule
from lightning_wse.data._raw_processor import RawDatasetProcessor
from lightning_wse.data._schedule import ScheduledBatchSampler, ScheduleStep
from lightning_wse.data._scheduled_module import ScheduledDataModule
from lightning_wse.data._streaming_processor import GptHDF5DataProcessor

__all__ = [
    "DataLoader",
    "DataProcessor",
    "GptHDF5DataProcessor",
    "GptHDF5MapDataProcessor",
    "HDF5DataModule",
    "ProcessorDataModule",
    "PydocDataModule",
    "RawDatasetProcessor",
    "Samples",
    "ScheduleStep",
    "ScheduledBatchSampler",
    "ScheduledDataModule",
]


def __getattr__(name: str) -> type:
    import importlib

    from lightning_wse.data._registry import OTHERS

    for module, _, kind in (each.partition(":") for each in OTHERS.values()):
        if kind == name:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(name)
