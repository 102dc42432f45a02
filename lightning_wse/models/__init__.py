"""Native models and their layers, with Model Zoo's argument and parameter names."""

from lightning_wse.models._attention import MultiheadAttention
from lightning_wse.models._decoder import ParallelDecoder, SequentialDecoder
from lightning_wse.models._embedding import EmbeddingLayer
from lightning_wse.models._feed_forward import FeedForwardNetwork
from lightning_wse.models._language_model import LanguageModel
from lightning_wse.models._lora import make_model_lora
from lightning_wse.models._masks import create_attention_mask
from lightning_wse.models._metrics import AccuracyMetric, BitsPerByteMetric, PerplexityMetric
from lightning_wse.models._moe import MoEConfig, SparseMoEBlock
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
from lightning_wse.models._transformer import (
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)
from lightning_wse.models._zoo_models import Gpt2Model, GptjModel, MptModel

__all__ = [
    "AccuracyMetric",
    "AlibiPositionEmbeddingLayer",
    "BitsPerByteMetric",
    "EmbeddingLayer",
    "FeedForwardNetwork",
    "FixedPositionEmbeddingLayer",
    "Gpt2Model",
    "GptjModel",
    "LanguageModel",
    "LearnedPositionEmbeddingLayer",
    "MoEConfig",
    "MptModel",
    "MultiheadAttention",
    "ParallelDecoder",
    "PerplexityMetric",
    "PretrainedLanguageModel",
    "PretrainedModel",
    "RelativePositionEmbeddingLayer",
    "RotaryPositionEmbeddingHelper",
    "Routing",
    "SequentialDecoder",
    "SparseMoEBlock",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "create_attention_mask",
    "get_norm",
    "make_model_lora",
]


def __getattr__(name: str) -> type:
    import importlib

    from lightning_wse.models._registry import OTHERS

    for module, _, kind in (each.partition(":") for each in OTHERS.values()):
        if kind == name:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(name)
