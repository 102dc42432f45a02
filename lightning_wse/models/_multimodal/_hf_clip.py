"""CLIP's image encoder as a `ViTModel`."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from lightning_wse.models._deferred import Weights, check_shapes, held_weights
from lightning_wse.models._hf import _hub
from lightning_wse.models._hf._family import ACTIVATIONS, BIASES, DOWN, OUT, QKV, UP
from lightning_wse.models._keys import Keys
from lightning_wse.models._loading import allocate
from lightning_wse.models._vision._patches import sides
from lightning_wse.models._vision._vit import ViTConfig, ViTModel

MODEL_TYPE = "clip_vision_model"
_SAME = {
    **{name: name for name in ("hidden_size", "num_hidden_layers", "num_channels", "initializer_range")},
    "num_heads": "num_attention_heads",
    "filter_size": "intermediate_size",
    "layer_norm_epsilon": "layer_norm_eps",
}
_FIXED = {
    **dict.fromkeys((*BIASES, "norm_first", "prepend_cls_token", "use_conv_patchified_embedding"), True),
    **dict.fromkeys(("use_post_embed_layer_norm", "use_final_layer_norm"), True),
    **dict.fromkeys(("use_embed_proj_bias", "use_encoder_pooler_layer"), False),
    "position_embedding_type": "learned",
    "attention_type": "scaled_dot_product",
}
_LAYERS = {
    "embedding_layer.cls_embedding": "embeddings.class_embedding",
    "embedding_layer.linear_proj": "embeddings.patch_embedding",
    "embedding_layer.position_embeddings": "embeddings.position_embedding",
    "embedding_layer.post_embed_ln": "pre_layrnorm",
    "encoder.transformer_encoder.norm": "post_layernorm",
    "encoder.transformer_encoder.layers": "encoder.layers",
    **{ours: f"self_attn.{letter}_proj" for ours, letter in zip(QKV, "qkv", strict=True)},
    **{OUT: "self_attn.out_proj", UP: "mlp.fc1", DOWN: "mlp.fc2", "norm1": "layer_norm1", "norm2": "layer_norm2"},
}
_ANY_LAYER = re.compile("|".join(map(re.escape, _LAYERS)))


def read(config: Mapping[str, Any]) -> Keys:
    if config.get("model_type") != MODEL_TYPE:
        raise ValueError(f"the image encoder has the model_type {config.get('model_type')!r}, and must be CLIP's.")
    theirs = _hub.config_from(config)
    if theirs.hidden_act not in ACTIVATIONS:
        raise ValueError(f"the image encoder cannot express hidden_act={theirs.hidden_act!r}.")
    return {
        **{ours: getattr(theirs, name) for ours, name in _SAME.items()},
        **{name: [*sides(name, getattr(theirs, name))] for name in ("image_size", "patch_size")},
        **_FIXED,
        "nonlinearity": ACTIVATIONS[theirs.hidden_act],
        "dropout_rate": 0.0,
        "attention_dropout_rate": float(theirs.attention_dropout or 0),
    }


def write(keys: Mapping[str, Any]) -> dict[str, Any]:
    ours = ViTConfig(**keys)
    activation = next((theirs for theirs, name in ACTIVATIONS.items() if name == ours.nonlinearity), None)
    sizes = {name: sides(name, getattr(ours, name)) for name in ("image_size", "patch_size")}
    obstacles = [key for key, value in _FIXED.items() if getattr(ours, key) != value]
    obstacles += [name for name, (height, width) in sizes.items() if height != width]
    obstacles += ["nonlinearity"] * (activation is None)
    obstacles += ["attention_inner_dim"] * (ours.attention_inner_dim not in (None, ours.hidden_size))
    if obstacles:
        found = ", ".join(f"{key}={getattr(ours, key)!r}" for key in obstacles)
        raise ValueError(f"CLIP's image encoder cannot express {found}.")
    rate = ours.dropout_rate if ours.attention_dropout_rate is None else ours.attention_dropout_rate
    return {
        "model_type": MODEL_TYPE,
        **{name: getattr(ours, key) for key, name in _SAME.items()},
        **{name: both[0] for name, both in sizes.items()},
        "hidden_act": activation,
        "attention_dropout": float(rate),
    }


def their_name(ours: str) -> str:
    return _ANY_LAYER.sub(lambda found: _LAYERS[found[0]], ours)


def to_ours(stored: Weights, keys: Mapping[str, Any]) -> Weights:
    """``stored`` holds only the encoder. Releases of transformers differ in a prefix, and some saved a constant."""
    stored = {name.removeprefix("vision_model."): each for name, each in stored.items() if "position_ids" not in name}
    with torch.device("meta"):
        expected = held_weights(ViTModel(**keys).state_dict())
    check_shapes(stored, {their_name(name): each for name, each in expected.items()})
    return {name: stored[their_name(name)] for name in expected}


def load(pretrained: str, overrides: Mapping[str, Any]) -> ViTModel:
    """From a whole CLIP model, or from its image encoder alone. No weight is read for a model on the meta device."""
    origin = _hub.read_origin(pretrained)
    config = origin.config
    if config["model_type"] == "clip":
        config = config["vision_config"] | {"model_type": MODEL_TYPE}
    keys = read(config) | dict(overrides)
    with torch.device("meta"):
        encoder = ViTModel(**keys)
    allocate(encoder)
    if wanted := {name: each for name, each in encoder.named_parameters() if not each.is_meta}:
        stored = _hub.read_weights(origin.source)
        own = {name: each for name, each in stored.items() if name.startswith("vision_model.")}
        weights = to_ours(own or stored, keys)
        for name, each in wanted.items():
            each.detach().copy_(weights[name].load())
    return encoder
