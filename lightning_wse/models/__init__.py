"""Native models, with Model Zoo's argument and parameter names."""

from lightning_wse.models._language_model import LanguageModel
from lightning_wse.models._sequential_decoder import SequentialDecoder

__all__ = ["LanguageModel", "SequentialDecoder"]
