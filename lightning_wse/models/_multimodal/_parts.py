"""Image encoders and projectors, from their sections of a config."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from lightning_wse._checks import check_choice
from lightning_wse.models._checks import check_options
from lightning_wse.models._feed_forward import FeedForwardNetwork
from lightning_wse.models._initializers import InitializerSpec
from lightning_wse.models._multimodal import _hf_clip
from lightning_wse.models._nested import section_of, typed, within
from lightning_wse.models._vision._vit import ViTConfig, ViTModel

SelectMode = Literal["patch", "cls_patch"]


@dataclass(kw_only=True)
class _Projection:
    name: Literal["FeedForwardNetwork"] = "FeedForwardNetwork"
    input_unit: int
    layers_units: list[int]
    layers_activation: list[str | None] | None = None
    layers_dropout_rates: list[float | None] | None = None
    use_bias: bool = False
    kernel_initializer: InitializerSpec | None = None
    output_layer_initializer: InitializerSpec | None = None


def projection(given: Any, path: str, width: int) -> tuple[FeedForwardNetwork | None, int]:
    """For features of that width. Also the width of its result."""
    if given is None:
        return None, width
    keys = typed(_Projection, section_of(given, path), path)
    check_options(path, keys, _Projection)
    keys.pop("name", None)
    if keys["input_unit"] != width:
        raise ValueError(f"{path}.input_unit is {keys['input_unit']}, but the features have the width {width}.")
    if not isinstance(keys["layers_units"], list | tuple) or not keys["layers_units"]:
        raise ValueError(f"{path}.layers_units is {keys['layers_units']!r:.80}. Give the width after each layer.")
    # The spread of torch's own linear layer.
    fill = keys.pop("kernel_initializer", None) or {"name": "kaiming_uniform", "a": 5**0.5}
    with within(path):
        return FeedForwardNetwork(**keys, kernel_initializer=fill), keys["layers_units"][-1]


def image_encoder(given: Any, path: str, layer: int | None = None) -> ViTModel:
    """Its result is the output of one block: ``layer``, or else its own `image_layer_idx`."""
    keys = section_of(given, path)
    check_choice(f"{path}.name", keys.pop("name", "ViTModel"), ("ViTModel", "vit"))
    pretrained = keys.pop("pretrained", None)
    keys = typed(ViTConfig, keys, path)
    own = keys.get("image_layer_idx")
    if layer is not None and own not in (None, layer):
        raise ValueError(f"{path}.image_layer_idx is {own}, but image_feature_select_layer_idx, {layer}, decides.")
    keys["image_layer_idx"] = next(each for each in (layer, own, -1) if each is not None)
    with within(path):
        encoder = ViTModel(**keys) if pretrained is None else _hf_clip.load(str(pretrained), keys)
    # What comes after that block has no gradient, and DDP would wait for one.
    stack = encoder.encoder.transformer_encoder
    unused = stack.layers[keys["image_layer_idx"] % len(stack.layers) + 1 :]
    for part in (*unused, stack.norm, encoder.encoder.pooler):
        if part is not None:
            part.requires_grad_(False)
    return encoder


def keys_of_encoder(encoder: ViTModel) -> dict[str, Any]:
    return {"name": "ViTModel", **dataclasses.asdict(encoder.config)}


def count_features(encoder: ViTModel, mode: SelectMode) -> int:
    check_choice("image_feature_select_mode", mode, ("patch", "cls_patch"))
    if mode == "cls_patch" and not encoder.config.prepend_cls_token:
        raise ValueError("image_feature_select_mode='cls_patch' needs an encoder with prepend_cls_token.")
    return encoder.embedding_layer.num_patches + (mode == "cls_patch")


def features_of(encoder: ViTModel, images: Tensor, mode: SelectMode) -> Tensor:
    return encoder(images)[:, -count_features(encoder, mode) :]
