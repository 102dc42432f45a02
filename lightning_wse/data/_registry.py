"""Data processors by their Model Zoo names."""

from lightning_wse.data._processor import GptHDF5MapDataProcessor
from lightning_wse.data._raw_processor import RawDatasetProcessor
from lightning_wse.data._streaming_processor import GptHDF5DataProcessor

PROCESSORS: dict[str, type] = {
    each.__name__: each for each in (GptHDF5DataProcessor, GptHDF5MapDataProcessor, RawDatasetProcessor)
}
