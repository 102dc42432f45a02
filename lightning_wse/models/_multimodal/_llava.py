"""LLaVA: one image, at a fixed place in the text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from lightning_wse._checks import check_choice
from lightning_wse.models._multimodal import _parts
from lightning_wse.models._multimodal._base import Insert, MultimodalConfig, MultimodalModel
from lightning_wse.models._nested import section_of, without_idle
from lightning_wse.models._vision._vit import ViTModel
from lightning_wse.models._zoo_model import entries


@dataclass(kw_only=True)
class LlavaConfig(MultimodalConfig):
    """The arguments of `LlavaModel`.

    Args:
        image_model: The keys of a vision transformer, or a CLIP model as `pretrained`.
        projector: Under `image_model`, the arguments of a `FeedForwardNetwork` from the one width to the other.
        image_feature_select_layer_idx: The block whose output is the features. -1 is the last.
        image_feature_select_mode: `cls_patch` also keeps the class token's.
        image_start_idx: The position of the first feature.
        image_token_index: For an export to transformers, which finds the place of an image by this token.
    """

    image_model: dict[str, Any]
    projector: dict[str, Any] | None = None
    image_feature_select_layer_idx: int = -1
    image_feature_select_mode: _parts.SelectMode = "patch"
    image_start_idx: int = 1
    image_token_index: int = 0


class LlavaModel(MultimodalModel):
    """A decoder whose embeddings, from `image_start_idx` on, are overwritten by the features of `image_data`."""

    def __init__(self, **keys: Any) -> None:
        super().__init__(LlavaConfig(**keys))
        config = self.config
        for name in ("image_start_idx", "image_token_index"):
            if type(value := getattr(config, name)) is not int or value < 0:
                raise ValueError(f"{name} must be an integer of at least 0, not {value!r}.")
        projectors = {k: v for k, v in section_of(config.projector or {}, "projector").items() if v is not None}
        for key in projectors:
            check_choice("A key of projector", key, ("image_model",))
        encoder = _parts.image_encoder(config.image_model, "image_model", config.image_feature_select_layer_idx)
        self._num_patches = _parts.count_features(encoder, config.image_feature_select_mode)
        projector, width = _parts.projection(
            projectors.get("image_model"), "projector.image_model", encoder.config.hidden_size
        )
        parts = {"image_model": encoder, "text_model": self._new_decoder(), "projector_image_model": projector}
        self._complete(width, "projector.image_model", **parts)

    def _insertion(self, batch: Mapping[str, Tensor]) -> Insert:
        ids, images = entries(batch, "text_input_ids", "image_data")
        start, end = self.config.image_start_idx, self.config.image_start_idx + self._num_patches
        if end > ids.shape[-1]:
            raise ValueError(
                f"The {self._num_patches} features of an image, from image_start_idx={start} on, do not fit in "
                f"{ids.shape[-1]} tokens. Use longer sequences, or fewer patches."
            )
        if images.shape[:1] != ids.shape[:1]:
            raise ValueError(f"image_data has the shape {list(images.shape)}. Give one image for each of {len(ids)}.")
        features = _parts.features_of(self._encoder, images, self.config.image_feature_select_mode)
        if "projector_image_model" in self.model:
            features = self.model["projector_image_model"](features)
        return lambda x: torch.cat([x[:, :start], features.to(x.dtype), x[:, end:]], 1)

    @property
    def _encoder(self) -> ViTModel:
        return cast(ViTModel, self.model["image_model"])

    def _keys(self) -> dict[str, Any]:
        return super()._keys() | {"image_model": _parts.keys_of_encoder(self._encoder) | {"image_layer_idx": None}}

    @classmethod
    def _from_file(cls, keys: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        keys, idle = super()._from_file(keys)
        image, more = without_idle(keys.get("image_model"), "image_model")
        return (keys if image is None else keys | {"image_model": image}), idle + more
