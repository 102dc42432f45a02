"""Several images in a text, each seen by several encoders."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_wse._schema import filled
from lightning_wse.models._checks import check_indices
from lightning_wse.models._multimodal import _parts
from lightning_wse.models._multimodal._base import Insert, MultimodalConfig, MultimodalModel
from lightning_wse.models._nested import without_idle
from lightning_wse.models._zoo_model import entries

_PATH = "image_model_list"


@dataclass(kw_only=True)
class MultimodalSimpleConfig(MultimodalConfig):
    """The arguments of `MultimodalSimpleModel`.

    Args:
        image_model_list: `image_models`, each an `image_encoder` with an optional `projection_layer`; an optional
            `global_image_projection` for them all; and `image_feature_select_mode`.
    """

    image_model_list: dict[str, Any]


@dataclass(kw_only=True)
class _Tower:
    image_encoder: dict[str, Any]
    projection_layer: dict[str, Any] | None = None


@dataclass(kw_only=True)
class _Towers:
    image_models: list[_Tower]
    global_image_projection: dict[str, Any] | None = None
    image_feature_select_mode: _parts.SelectMode = "patch"


class ImageEncoders(nn.Module):
    """Maps `[images, channels, height, width]` to each encoder's features, one after the other."""

    def __init__(self, config: _Towers) -> None:
        super().__init__()
        self.mode, self.num_patches = config.image_feature_select_mode, 0
        self.image_model_list = nn.ModuleList()
        widths = []
        for index, tower in enumerate(config.image_models):
            path = f"{_PATH}.image_models[{index}]"
            encoder = _parts.image_encoder(tower.image_encoder, f"{path}.image_encoder")
            own, width = _parts.projection(
                tower.projection_layer, f"{path}.projection_layer", encoder.config.hidden_size
            )
            self.image_model_list.append(nn.ModuleList([encoder, own or nn.Identity()]))
            self.num_patches += _parts.count_features(encoder, self.mode)
            widths.append(width)
        if len(set(widths)) != 1:
            raise ValueError(
                f"{_PATH}.image_models give features of the widths {widths}. List at least one encoder, and bring "
                "all to one width with a projection_layer each."
            )
        shared, self.width = _parts.projection(
            config.global_image_projection, f"{_PATH}.global_image_projection", widths[0]
        )
        self.projection = shared or nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        towers: Any = self.image_model_list
        return self.projection(torch.cat([own(_parts.features_of(each, images, self.mode)) for each, own in towers], 1))


class MultimodalSimpleModel(MultimodalModel):
    """A decoder whose embeddings at `image_data_loc` are overwritten by the features of `image_data`."""

    def __init__(self, **keys: Any) -> None:
        super().__init__(MultimodalSimpleConfig(**keys))
        encoders = ImageEncoders(filled(_Towers, self.config.image_model_list, _PATH))
        self._num_patches = encoders.num_patches
        projector = f"{_PATH}.global_image_projection"
        self._complete(encoders.width, projector, image_model=encoders, text_model=self._new_decoder())

    def _insertion(self, batch: Mapping[str, Tensor]) -> Insert:
        ids, images, places = entries(batch, "text_input_ids", "image_data", "image_data_loc")
        if images.dim() != 5 or len(images) != len(ids) or places.shape != (*images.shape[:2], self._num_patches):
            raise ValueError(
                f"image_data must be [{len(ids)}, images, channels, height, width], and image_data_loc [{len(ids)}, "
                f"images, {self._num_patches}], with a position for each feature; found {list(images.shape)} and "
                f"{list(places.shape)}. Prepare the data with num_patches={self._num_patches}."
            )
        check_indices("image_data_loc", places, "sequence length plus 1", ids.shape[-1] + 1)
        features = self.model["image_model"](images.flatten(0, 1))
        features = features.reshape(len(ids), -1, features.shape[-1])
        index = places.flatten(1).long()[..., None].expand_as(features)
        # One position more, for what is discarded.
        return lambda x: F.pad(x, (0, 0, 0, 1)).scatter(1, index, features.to(x.dtype))[:, :-1].contiguous()

    def _keys(self) -> dict[str, Any]:
        keys = super()._keys()
        towers: Any = self.model["image_model"].image_model_list
        for section, (encoder, _) in zip(keys[_PATH]["image_models"], towers, strict=True):
            section["image_encoder"] = _parts.keys_of_encoder(encoder)
        return keys

    @classmethod
    def _from_file(cls, keys: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        keys, idle = super()._from_file(copy.deepcopy(keys))
        towers = keys[_PATH].get("image_models") if isinstance(keys.get(_PATH), dict) else None
        for index, tower in enumerate(towers if isinstance(towers, list) else ()):
            if isinstance(tower, dict) and "image_encoder" in tower:
                path = f"{_PATH}.image_models[{index}].image_encoder"
                tower["image_encoder"], more = without_idle(tower["image_encoder"], path)
                idle += more
        return keys, idle
