"""What counting a model's work cannot see in its tensors."""

from typing import Any

from torch import nn

from lightning_wse.models._decoder import Decoder
from lightning_wse.models._moe import SparseMoEBlock

_LENGTH_KEYS = ("max_position_embeddings", "n_positions")


def windows_of(model: nn.Module) -> dict[str, int]:
    """By the name of each block with a sliding window, the keys that a query sees."""
    names = {module: name for name, module in model.named_modules()}
    found: dict[str, int] = {}
    for module, name in names.items():
        config: Any = getattr(module, "config", None)
        if isinstance(module, Decoder):
            keys = (config.attention_sliding_window_length or 0) + (config.attention_sink_tokens or 0)
            found |= {names[module.transformer_decoder.layers[index]]: keys for index in config.windowed_layers}
        elif isinstance(index := getattr(module, "layer_idx", None), int) and getattr(config, "sliding_window", None):
            kinds = getattr(config, "layer_types", None)
            if not kinds or kinds[index] == "sliding_attention":
                found[name.rpartition(".")[0]] = config.sliding_window
    return found


def has_experts(model: nn.Module) -> bool:
    return any(isinstance(each, SparseMoEBlock) or hasattr(each, "experts") for each in model.modules())


def longest_sequence(model: nn.Module) -> int | None:
    """The innermost config's, since that of a wrapper around a transformers model has only defaults."""
    configs = [getattr(each, "config", None) for each in model.modules()]
    return next(filter(None, (getattr(each, key, None) for each in reversed(configs) for key in _LENGTH_KEYS)), None)
