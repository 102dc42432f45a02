"""To and from transformers' `ViTForImageClassification`. The functions are those of `Exchange`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_wse.models._deferred import Weights, derived, held
from lightning_wse.models._hf._family import ACTIVATIONS, DOWN, OUT, QKV, UP
from lightning_wse.models._hf._hub import config_from
from lightning_wse.models._vision._patches import sides
from lightning_wse.models._vision._vit import ViTClassifierConfig

_NAME = "vision_transformer"
# Their key for each of ours that means the same.
_SAME = {
    **{key: key for key in ("hidden_size", "num_hidden_layers", "num_channels", "initializer_range")},
    "num_heads": "num_attention_heads",
    "filter_size": "intermediate_size",
    "layer_norm_epsilon": "layer_norm_eps",
    "dropout_rate": "hidden_dropout_prob",
    "attention_dropout_rate": "attention_probs_dropout_prob",
    "use_projection_bias_in_attention": "qkv_bias",
}
_FIXED = {
    "norm_first": True,
    "attention_type": "scaled_dot_product",
    "prepend_cls_token": True,
    "use_post_embed_layer_norm": False,
    "use_final_layer_norm": True,
    "use_encoder_pooler_layer": False,
}
# Each layer of a block as their files name it, and as their modules do, whose names a file may also have.
_BLOCK = {
    QKV[0]: ("attention.attention.query", "attention.q_proj"),
    QKV[1]: ("attention.attention.key", "attention.k_proj"),
    QKV[2]: ("attention.attention.value", "attention.v_proj"),
    OUT: ("attention.output.dense", "attention.o_proj"),
    UP: ("intermediate.dense", "mlp.fc1"),
    DOWN: ("output.dense", "mlp.fc2"),
    "norm1": ("layernorm_before", "layernorm_before"),
    "norm2": ("layernorm_after", "layernorm_after"),
}
_STACK = "model.vit_model.encoder.transformer_encoder"
_PROJECTION = "model.vit_model.embedding_layer.linear_proj"
_TOKEN = "model.vit_model.embedding_layer.cls_embedding"
_POSITIONS = "model.vit_model.embedding_layer.position_embeddings.weight"
_HEAD = "model.classifier.classifier.ffn.0.linear_layer"
# Of their other classes on this body. Their classifier drops these too.
_UNUSED = ("pooler.", "decoder.", "embeddings.mask_token")


def read(config: Mapping[str, Any], name: str | None) -> tuple[str, dict[str, Any]]:
    theirs = config_from(config)
    if name not in (None, _NAME):
        raise ValueError(f"a ViT can only become {_NAME!r}, not {name!r}.")
    if theirs.hidden_act not in ACTIVATIONS:
        raise ValueError(f"{_NAME} cannot express hidden_act={theirs.hidden_act!r}.")
    problem = theirs.problem_type or ("regression" if theirs.num_labels == 1 else None)
    if problem not in (None, "single_label_classification"):
        raise ValueError(f"{_NAME} chooses one class of several, and cannot express problem_type={problem!r}.")
    keys = {ours: getattr(theirs, key) for ours, key in _SAME.items()}
    keys |= {key: list(sides(key, getattr(theirs, key))) for key in ("image_size", "patch_size")}
    if head_size := getattr(theirs, "head_dim", None):
        keys["attention_inner_dim"] = head_size * theirs.num_attention_heads
    return _NAME, keys | {
        "nonlinearity": ACTIVATIONS[theirs.hidden_act],
        "embedding_dropout_rate": theirs.hidden_dropout_prob,
        "use_conv_patchified_embedding": True,
        "num_classes": theirs.num_labels or ViTClassifierConfig.num_classes,
    }


def write(name: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    ours = ViTClassifierConfig(**keys)
    for key, expected in _FIXED.items():
        if getattr(ours, key) != expected:
            raise ValueError(f"transformers' ViT cannot express {key}={getattr(ours, key)!r}.")
    wanted = "silu" if ours.nonlinearity == "swish" else ours.nonlinearity
    if not (activations := [theirs for theirs, own in ACTIVATIONS.items() if own == wanted]):
        raise ValueError(f"transformers' ViT cannot express nonlinearity={ours.nonlinearity!r}.")
    if ours.attention_dropout_rate is None:
        ours.attention_dropout_rate = ours.dropout_rate
    config = {key: getattr(ours, own) for own, key in _SAME.items()}
    for key in ("image_size", "patch_size"):
        height, width = sides(key, getattr(ours, key))
        config[key] = height if height == width else [height, width]
    if ours.attention_inner_dim not in (None, ours.hidden_size):
        config["head_dim"] = (ours.attention_inner_dim or 0) // ours.num_heads
    return config | {
        "model_type": "vit",
        "architectures": ["ViTForImageClassification"],
        "hidden_act": activations[0],
        "id2label": {str(label): f"LABEL_{label}" for label in range(ours.num_classes)},
        "label2id": {f"LABEL_{label}": label for label in range(ours.num_classes)},
    }


def _names(depth: int, qkv_bias: bool, *, as_modules: bool = False) -> dict[str, str]:
    """Theirs for each of ours, without the prefix of their body."""
    layers = {_PROJECTION: "embeddings.patch_embeddings.projection", f"{_STACK}.norm": "layernorm", _HEAD: "classifier"}
    for index in range(depth):
        block = f"layers.{index}" if as_modules else f"encoder.layer.{index}"
        layers |= {f"{_STACK}.layers.{index}.{ours}": f"{block}.{both[as_modules]}" for ours, both in _BLOCK.items()}
    names = {_TOKEN: "embeddings.cls_token", _POSITIONS: "embeddings.position_embeddings"}
    for ours, theirs in layers.items():
        kinds = ("weight", "bias") if qkv_bias or not ours.endswith(QKV) else ("weight",)
        names |= {f"{ours}.{kind}": f"{theirs}.{kind}" for kind in kinds}
    return names


def to_ours(weights: Weights, config: Mapping[str, Any], name: str) -> Weights:
    theirs, found = config_from(config), {key.removeprefix("vit."): each for key, each in weights.items()}
    as_modules = any(key.startswith("layers.") for key in found)
    names = _names(theirs.num_hidden_layers, theirs.qkv_bias, as_modules=as_modules)
    for key in (key for ours, key in names.items() if key not in found and not ours.startswith(_HEAD)):
        raise ValueError(f"the weights do not fit the config: {key} is missing.")
    result = {ours: found.pop(key) for ours, key in names.items() if key in found}
    for key in (key for key in found if not key.startswith(_UNUSED)):
        raise ValueError(f"the weights do not fit the config: {key} has no place in the model.")
    result[_TOKEN] = derived(torch.flatten, result[_TOKEN])
    result[_POSITIONS] = derived(lambda table: table.squeeze(0), result[_POSITIONS])
    return result


def to_theirs(weights: Weights, name: str, keys: Mapping[str, Any]) -> Weights:
    """They always have biases and positions, so those that we lack are written as zeros."""
    ours, own = ViTClassifierConfig(**keys), dict(weights)
    names = _names(ours.num_hidden_layers, ours.use_projection_bias_in_attention)
    for bias in (key for key in names if key.endswith(".bias") and key not in own):
        weight = own[bias.removesuffix("bias") + "weight"]
        own[bias] = held(torch.zeros(weight.shape[0], dtype=weight.dtype))
    (height, width), patch = sides("image_size", ours.image_size), sides("patch_size", ours.patch_size)
    if ours.position_embedding_type is None:
        tokens = 1 + height // patch[0] * (width // patch[1])
        own[_POSITIONS] = held(torch.zeros(tokens, ours.hidden_size, dtype=own[_TOKEN].dtype))
    if not ours.use_conv_patchified_embedding:
        own[f"{_PROJECTION}.weight"] = derived(partial(_as_kernel, patch), own[f"{_PROJECTION}.weight"])
    own[_TOKEN] = derived(lambda token: token[None, None], own[_TOKEN])
    own[_POSITIONS] = derived(lambda table: table[None], own[_POSITIONS])
    return {theirs if key.startswith(_HEAD) else f"vit.{theirs}": own[key] for key, theirs in names.items()}


def _as_kernel(patch: tuple[int, int], weight: Tensor) -> Tensor:
    return weight.unflatten(1, (*patch, -1)).permute(0, 3, 1, 2).contiguous()
