"""Native models and their layers, with Model Zoo's argument and parameter names."""

from lightning_wse.models._attention import MultiheadAttention
from lightning_wse.models._decoder import ParallelDecoder, SequentialDecoder
from lightning_wse.models._diffusion._dit import DiT
from lightning_wse.models._dpo import DPOModel
from lightning_wse.models._embedding import EmbeddingLayer
from lightning_wse.models._encoders._bert import BertForPretraining
from lightning_wse.models._encoders._dpr import DPRModel
from lightning_wse.models._encoders._esm2 import Esm2ForPretraining, Esm2ForSequenceClassification
from lightning_wse.models._encoders._heads import (
    BertForQuestionAnswering,
    BertForSequenceClassification,
    BertForSummarization,
    BertForTokenClassification,
)
from lightning_wse.models._feed_forward import FeedForwardNetwork
from lightning_wse.models._language_model import LanguageModel
from lightning_wse.models._lora import make_model_lora
from lightning_wse.models._masks import create_attention_mask
from lightning_wse.models._metrics import AccuracyMetric, BitsPerByteMetric, PerplexityMetric
from lightning_wse.models._moe import MoEConfig, SparseMoEBlock
from lightning_wse.models._multimodal._llava import LlavaModel
from lightning_wse.models._multimodal._simple import MultimodalSimpleModel
from lightning_wse.models._norms import get_norm
from lightning_wse.models._positions import (
    AlibiPositionEmbeddingLayer,
    FixedPositionEmbeddingLayer,
    LearnedPositionEmbeddingLayer,
    RelativePositionEmbeddingLayer,
)
from lightning_wse.models._pretrained import PretrainedLanguageModel, PretrainedModel
from lightning_wse.models._rotary import RotaryPositionEmbeddingHelper
from lightning_wse.models._routing import Routing
from lightning_wse.models._segmentation._overlap import DiceCoefficientMetric, MeanIOUMetric
from lightning_wse.models._segmentation._unet import UNet
from lightning_wse.models._seq2seq._t5 import T5ForConditionalGeneration
from lightning_wse.models._transformer import (
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)
from lightning_wse.models._vision._vit import ViTForClassification
from lightning_wse.models._zoo_models import Gpt2Model, GptjModel, MptModel

__all__ = [
    "AccuracyMetric",
    "AlibiPositionEmbeddingLayer",
    "BertForPretraining",
    "BertForQuestionAnswering",
    "BertForSequenceClassification",
    "BertForSummarization",
    "BertForTokenClassification",
    "BitsPerByteMetric",
    "DPOModel",
    "DPRModel",
    "DiT",
    "DiceCoefficientMetric",
    "EmbeddingLayer",
    "Esm2ForPretraining",
    "Esm2ForSequenceClassification",
    "FeedForwardNetwork",
    "FixedPositionEmbeddingLayer",
    "Gpt2Model",
    "GptjModel",
    "LanguageModel",
    "LearnedPositionEmbeddingLayer",
    "LlavaModel",
    "MeanIOUMetric",
    "MoEConfig",
    "MptModel",
    "MultiheadAttention",
    "MultimodalSimpleModel",
    "ParallelDecoder",
    "PerplexityMetric",
    "PretrainedLanguageModel",
    "PretrainedModel",
    "RelativePositionEmbeddingLayer",
    "RotaryPositionEmbeddingHelper",
    "Routing",
    "SequentialDecoder",
    "SparseMoEBlock",
    "T5ForConditionalGeneration",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "UNet",
    "ViTForClassification",
    "create_attention_mask",
    "get_norm",
    "make_model_lora",
]
