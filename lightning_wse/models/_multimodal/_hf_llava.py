"""`LlavaModel` to and from transformers' `LlavaForConditionalGeneration`."""

import re
from collections.abc import Mapping
from typing import Any, cast

from lightning_wse.models._config import DecoderConfig
from lightning_wse.models._deferred import Weights, check_shapes, held_weights
from lightning_wse.models._family_keys import skeleton
from lightning_wse.models._hf import _hub, _layout
from lightning_wse.models._hf._families import FAMILIES, native_keys
from lightning_wse.models._hf._family import ACTIVATIONS
from lightning_wse.models._keys import Keys, config_of, expected_weights
from lightning_wse.models._multimodal import _hf_clip
from lightning_wse.models._multimodal._llava import LlavaModel
from lightning_wse.models._nested import within
from lightning_wse.models._traits import differences, factors, traits

_DECODERS = ("llama", "mistral")
_MODES = {"default": "patch", "full": "cls_patch"}
_IMAGE, _TEXT = "model.image_model.", "model.text_model."
_PROJECTOR = {
    f"model.projector_image_model.ffn.{index}.linear_layer.{kind}": f"linear_{index + 1}.{kind}"
    for index in (0, 1)
    for kind in ("weight", "bias")
}
# Files and models in memory, of several releases, differ in these prefixes.
_PART = re.compile(r"(?:model\.)?(?:(vision_tower|multi_modal_projector|language_model)\.)?(.*)")


def read(config: Mapping[str, Any], name: str | None) -> tuple[str, Keys]:
    if name not in (None, "llava"):
        raise ValueError(f"a llava model cannot be read as {name!r}.")
    theirs = _hub.config_from(config)
    image, text = _sections(config)
    with within("vision_config"):
        encoder = _hf_clip.read(image)
    with within("text_config"):
        if text["model_type"] not in _DECODERS:
            raise ValueError(f"its model_type is {text['model_type']!r}, and must be {' or '.join(_DECODERS)}.")
        decoder = native_keys(text)
    # Their first hidden state is the embeddings, which no block gives.
    layer, depth = theirs.vision_feature_layer, encoder["num_hidden_layers"]
    if not isinstance(layer, int) or not 0 < abs(layer) <= depth:
        raise ValueError(f"vision_feature_layer is {layer!r}, and must be the output of one of the {depth} blocks.")
    if theirs.projector_hidden_act not in ACTIVATIONS:
        raise ValueError(f"the projector cannot express projector_hidden_act={theirs.projector_hidden_act!r}.")
    projector = {
        "input_unit": encoder["hidden_size"],
        "layers_units": [text["hidden_size"]] * 2,
        "layers_activation": [ACTIVATIONS[theirs.projector_hidden_act], None],
        "use_bias": theirs.multimodal_projector_bias,
    }
    return "llava", {
        "image_model": encoder,
        "text_model": {"name": text["model_type"], **decoder},
        "projector": {"image_model": projector},
        "image_feature_select_layer_idx": layer - (layer > 0),
        "image_feature_select_mode": _MODES[theirs.vision_feature_select_strategy],
        "image_token_index": theirs.image_token_index,
    }


def _sections(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """With the defaults that a file leaves out."""
    theirs = _hub.config_from(config)
    text = _hub.config_data(theirs.text_config) | {"tie_word_embeddings": theirs.tie_word_embeddings}
    return _hub.config_data(theirs.vision_config), text


def write(name: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    model = cast(LlavaModel, skeleton(name, keys))
    ours, decoder = model.config, model._decoder.config
    with within("image_model"):
        image = _hf_clip.write(vars(model._encoder.config))
    if ours.image_token_index >= decoder.vocab_size:
        raise ValueError(f"image_token_index is {ours.image_token_index}, but vocab_size is {decoder.vocab_size}.")
    projector = (ours.projector or {}).get("image_model") or {}
    first, *rest = projector.get("layers_activation") or [None, None]
    activation = next((theirs for theirs, own in ACTIVATIONS.items() if own == (first or "linear")), None)
    is_plain = activation and rest in ([None], ["linear"])
    if not is_plain or list(projector.get("layers_units", ())) != [decoder.hidden_size] * 2:
        raise ValueError(
            f"projector.image_model: transformers has only two layers of the width {decoder.hidden_size}, with a "
            "plain activation between them."
        )
    depth = image["num_hidden_layers"]
    config = {
        "model_type": "llava",
        "vision_config": image,
        "text_config": _text_config(decoder),
        "tie_word_embeddings": decoder.share_embedding_weights,
        "projector_hidden_act": activation,
        "multimodal_projector_bias": bool(projector.get("use_bias")),
        "vision_feature_layer": ours.image_feature_select_layer_idx % depth - depth,
        "vision_feature_select_strategy": {v: k for k, v in _MODES.items()}[ours.image_feature_select_mode],
        "image_token_index": ours.image_token_index,
        "image_seq_length": model._num_patches,
    }
    return _hub.config_data(_hub.config_from(config)) | {"architectures": ["LlavaForConditionalGeneration"]}


def _text_config(ours: DecoderConfig) -> dict[str, Any]:
    """Of the first family whose config, when it is read back, means the same."""
    obstacles = []
    for kind in _DECODERS:
        with within("text_model"):
            config = _hub.config_data(_hub.config_from(FAMILIES[kind].write(ours)))
            target = config_of(native_keys(config))
        obstacles.append(differences(traits(ours) | factors(ours), traits(target) | factors(target)))
        if not obstacles[-1]:
            return config
    found = ", ".join(f"{key}={mine!r:.80}" for key, mine, _ in min(obstacles, key=len))
    raise ValueError(f"text_model: neither Llama nor Mistral can express {found}.")


def to_ours(weights: Weights, config: Mapping[str, Any], name: str) -> Weights:
    parts: dict[str, Weights] = {"vision_tower": {}, "multi_modal_projector": {}, "language_model": {}}
    for key, each in weights.items():
        found = _PART.fullmatch(key)
        assert found is not None
        parts[found[1] or "language_model"][found[2]] = each
    keys = read(config, name)[1]
    image = _hf_clip.to_ours(parts["vision_tower"], keys["image_model"])
    text = _layout.to_ours(parts["language_model"], _sections(config)[1])
    expected, projector = held_weights(skeleton(name, keys).state_dict()), parts["multi_modal_projector"]
    names = {ours: theirs for ours, theirs in _PROJECTOR.items() if ours in expected}
    check_shapes(projector, {theirs: expected[ours] for ours, theirs in names.items()})
    return {
        **{_IMAGE + key: each for key, each in image.items()},
        **{_TEXT + key: each for key, each in text.items()},
        **{ours: projector[theirs] for ours, theirs in names.items()},
    }


def to_theirs(weights: Weights, name: str, keys: Mapping[str, Any]) -> Weights:
    """Under the names of the published files, which every release of transformers reads."""
    check_shapes(weights, held_weights(skeleton(name, keys).state_dict()))
    config = write(name, keys)["text_config"]
    target = config_of(native_keys(config))
    own = {key: weights[_TEXT + key] for key in expected_weights(target)}
    text = _layout.to_theirs(own, target, FAMILIES[config["model_type"]].layout(target))
    image = {key.removeprefix(_IMAGE): each for key, each in weights.items() if key.startswith(_IMAGE)}
    return {
        **{f"vision_tower.vision_model.{_hf_clip.their_name(key)}": each for key, each in image.items()},
        **{f"multi_modal_projector.{theirs}": weights[ours] for ours, theirs in _PROJECTOR.items() if ours in weights},
        **{f"language_model.{key}": each for key, each in text.items()},
    }
