"""Batches from raw text, tokens, tables and images, in Model Zoo's layouts."""

from lightning_wse.data._base import DataProcessor, Samples
from lightning_wse.data._data_module import HDF5DataModule, ProcessorDataModule
from lightning_wse.data._dpo import DpoHDF5DataProcessor
from lightning_wse.data._encoders._dpr import DPRHDF5DataProcessor
from lightning_wse.data._encoders._hdf5 import BertHDF5DataProcessor
from lightning_wse.data._encoders._pretraining import BertCSVDataProcessor, BertCSVDynamicMaskDataProcessor
from lightning_wse.data._encoders._questions import BertQADataProcessor
from lightning_wse.data._encoders._sentences import (
    MNLIDataProcessor,
    SequenceClassificationDataProcessor,
    SST2DataProcessor,
)
from lightning_wse.data._encoders._summaries import BertSumCSVDataProcessor
from lightning_wse.data._encoders._tagging import BertTokenClassifierDataProcessor
from lightning_wse.data._input import DataLoader
from lightning_wse.data._latents import DiffusionLatentImageNet1KProcessor
from lightning_wse.data._multimodal import LlavaHDF5MapDataProcessor, MultimodalSimpleHDF5MapDataProcessor
from lightning_wse.data._plain import PlainProcessor
from lightning_wse.data._processor import GptHDF5MapDataProcessor
from lightning_wse.data._pydoc import PydocDataModule
from lightning_wse.data._raw_processor import RawDatasetProcessor
from lightning_wse.data._schedule import ScheduledBatchSampler, ScheduleStep
from lightning_wse.data._scheduled_module import ScheduledDataModule
from lightning_wse.data._segmentation import SegmentationDataProcessor
from lightning_wse.data._seq2seq._t5 import T5DynamicDataProcessor
from lightning_wse.data._seq2seq._translation import TransformerDynamicDataProcessor
from lightning_wse.data._streaming_processor import GptHDF5DataProcessor
from lightning_wse.data._vision._imagenet import ImageNet1KProcessor

__all__ = [
    "BertCSVDataProcessor",
    "BertCSVDynamicMaskDataProcessor",
    "BertHDF5DataProcessor",
    "BertQADataProcessor",
    "BertSumCSVDataProcessor",
    "BertTokenClassifierDataProcessor",
    "DPRHDF5DataProcessor",
    "DataLoader",
    "DataProcessor",
    "DiffusionLatentImageNet1KProcessor",
    "DpoHDF5DataProcessor",
    "GptHDF5DataProcessor",
    "GptHDF5MapDataProcessor",
    "HDF5DataModule",
    "ImageNet1KProcessor",
    "LlavaHDF5MapDataProcessor",
    "MNLIDataProcessor",
    "MultimodalSimpleHDF5MapDataProcessor",
    "PlainProcessor",
    "ProcessorDataModule",
    "PydocDataModule",
    "RawDatasetProcessor",
    "SST2DataProcessor",
    "Samples",
    "ScheduleStep",
    "ScheduledBatchSampler",
    "ScheduledDataModule",
    "SegmentationDataProcessor",
    "SequenceClassificationDataProcessor",
    "T5DynamicDataProcessor",
    "TransformerDynamicDataProcessor",
]
