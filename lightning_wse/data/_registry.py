"""Data processors by their Model Zoo names."""

from lightning_wse.data._processor import GptHDF5MapDataProcessor
from lightning_wse.data._raw_processor import RawDatasetProcessor
from lightning_wse.data._streaming_processor import GptHDF5DataProcessor

PROCESSORS: dict[str, type] = {
    each.__name__: each for each in (GptHDF5DataProcessor, GptHDF5MapDataProcessor, RawDatasetProcessor)
}

# By path, as the models of these families are.
OTHERS: dict[str, str] = {
    "BertCSVDataProcessor": "lightning_wse.data._encoders._pretraining:BertCSVDataProcessor",
    "BertCSVDynamicMaskDataProcessor": "lightning_wse.data._encoders._pretraining:BertCSVDynamicMaskDataProcessor",
    "BertHDF5DataProcessor": "lightning_wse.data._encoders._hdf5:BertHDF5DataProcessor",
    "DPRHDF5DataProcessor": "lightning_wse.data._encoders._dpr:DPRHDF5DataProcessor",
    "SST2DataProcessor": "lightning_wse.data._encoders._sentences:SST2DataProcessor",
    "MNLIDataProcessor": "lightning_wse.data._encoders._sentences:MNLIDataProcessor",
    "SequenceClassificationDataProcessor": (
        "lightning_wse.data._encoders._sentences:SequenceClassificationDataProcessor"
    ),
    "BertTokenClassifierDataProcessor": "lightning_wse.data._encoders._tagging:BertTokenClassifierDataProcessor",
    "BertSumCSVDataProcessor": "lightning_wse.data._encoders._summaries:BertSumCSVDataProcessor",
    "BertQADataProcessor": "lightning_wse.data._encoders._questions:BertQADataProcessor",
    "T5DynamicDataProcessor": "lightning_wse.data._seq2seq._t5:T5DynamicDataProcessor",
    "TransformerDynamicDataProcessor": "lightning_wse.data._seq2seq._translation:TransformerDynamicDataProcessor",
    "DpoHDF5DataProcessor": "lightning_wse.data._dpo:DpoHDF5DataProcessor",
    "LlavaHDF5MapDataProcessor": "lightning_wse.data._multimodal:LlavaHDF5MapDataProcessor",
    "MultimodalSimpleHDF5MapDataProcessor": "lightning_wse.data._multimodal:MultimodalSimpleHDF5MapDataProcessor",
    "ImageNet1KProcessor": "lightning_wse.data._vision._imagenet:ImageNet1KProcessor",
    "DiffusionLatentImageNet1KProcessor": "lightning_wse.data._latents:DiffusionLatentImageNet1KProcessor",
    "SegmentationDataProcessor": "lightning_wse.data._segmentation:SegmentationDataProcessor",
}
