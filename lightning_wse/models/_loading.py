"""Builds a decoder with a Hugging Face model's weights, each read straight into its place.

Where parameters come out on the meta device, as for `plan` or for a phase that carries its weights, none is read.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lightning_wse._checks import check_choice
from lightning_wse.models import _exchange, _family_keys
from lightning_wse.models._config import DecoderConfig
from lightning_wse.models._decoder import Decoder
from lightning_wse.models._deferred import check_shapes, held_weights
from lightning_wse.models._description import Description, describe
from lightning_wse.models._drift import warn_of_drift
from lightning_wse.models._hf import _hub
from lightning_wse.models._hf._families import native_keys
from lightning_wse.models._hf._layout import to_ours
from lightning_wse.models._hf._overrides import overridden
from lightning_wse.models._keys import Keys, config_of, expected_weights, given_config, merged
from lightning_wse.models._origin import Origin
from lightning_wse.models._transformers_decoder import TransformersDecoder
from lightning_wse.models._zoo_model import ZooModel


def load_pretrained(
    pretrained: str, implementation: str, overrides: Mapping[str, Any] | None
) -> Decoder | TransformersDecoder:
    check_choice("implementation", implementation, ("native", "transformers"))
    origin = _hub.read_origin(str(pretrained))
    return (_native if implementation == "native" else _transformers)(origin, overrides or {})


def has_fused_experts(config: DecoderConfig) -> bool:
    return config.moe is None or config.moe.moe_implementation == "optimized"


def _native(origin: Origin, overrides: Mapping[str, Any]) -> Decoder:
    keys = native_keys(origin.config)
    try:
        _check_scaling(config_of(keys), overrides)
        with torch.device("meta"):
            decoder = Decoder(given_config(merged(keys, overrides, "moe")))
        _check_fit(keys, decoder, "Leave out the keys that change which weights the model has.")
    except (ValueError, TypeError) as error:
        raise ValueError(f"overrides: {error}") from None
    decoder._origin = origin
    allocate(decoder)
    _fill(decoder, origin)
    return decoder


def _fill(decoder: Decoder, origin: Origin) -> None:
    if wanted := {name: each for name, each in decoder.named_parameters() if not each.is_meta}:
        stored = _hub.read_weights(origin.source)
        weights = to_ours(stored, origin.config, fused_experts=has_fused_experts(decoder.config))
        for name in filter(_is_base, wanted):
            wanted[name].detach().copy_(weights[name].load())


def _is_base(name: str) -> bool:
    return not name.endswith((".lora_A", ".lora_B"))


def load_weights(module: nn.Module, pretrained: str) -> None:
    """Into the one model of ours or of transformers within ``module``, whose settings stay its own."""
    target = _language_model_in(module)
    if "pretrained" in getattr(module, "hparams", ()) and isinstance(
        getattr(module, "model", None), (Decoder, TransformersDecoder)
    ):
        raise ValueError(f"the model has pretrained weights already, and {pretrained} is a second source. Give one.")
    origin = _hub.read_origin(pretrained)
    try:
        if isinstance(target, ZooModel):
            _load_family(target, origin)
        else:
            (_load_native if isinstance(target, Decoder) else _load_transformers)(target, origin)
    except ValueError as error:
        raise ValueError(f"{pretrained}: {error}") from None


def _language_model_in(module: nn.Module) -> Any:
    ours = Decoder | ZooModel
    found = [each for each in module.modules() if isinstance(each, ours) or hasattr(each, "from_pretrained")]
    if not found or any(each not in set(found[0].modules()) for each in found):
        raise ValueError(
            f"Hugging Face weights go into one decoder of lightning_wse.models or one model of transformers, and a "
            f"{type(module).__name__} holds {'several' if found else 'neither'}. Load them in its own constructor."
        )
    return found[0]


def _load_native(decoder: Decoder, origin: Origin) -> None:
    keys = native_keys(origin.config)
    _check_fit(keys, decoder, "Give the model the same sizes, or use PretrainedLanguageModel, which takes them over.")
    warn_of_drift(Description(True, keys), decoder, origin.source)
    decoder._origin = origin
    _fill(decoder, origin)


def _load_family(model: ZooModel, origin: Origin) -> None:
    name = _family_keys.name_of(type(model)) or type(model).__name__
    found = _exchange.read(origin.config, name)
    assert found is not None
    theirs = _family_keys.skeleton(*found)
    own = {key: each for key, each in model.state_dict().items() if _is_base(key)}
    _exchange.check_change(held_weights(theirs.state_dict()), held_weights(own))
    warn_of_drift(describe(theirs), model, origin.source)
    _exchange.fill(model, name, origin)


def _load_transformers(lm: Any, origin: Origin) -> None:
    """Through a second model, since only transformers knows how a file's names map to its layers."""
    _hub.read_weights(origin.source)  # Its errors are clearer.
    options = {"config": copy.deepcopy(lm.config), "use_safetensors": True, "output_loading_info": True}
    other, report = _hub.attempt(
        "transformers cannot load it", lambda: type(lm).from_pretrained(origin.source, **options)
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"it lacks {len(missing)} weights of a {type(lm).__name__}, such as {missing[0]}.")
    lm.load_state_dict(other.state_dict())


def _check_scaling(theirs: DecoderConfig, overrides: Mapping[str, Any]) -> None:
    kind, factor = theirs.pos_scaling_type, theirs.pos_scaling_factor
    wanted = overrides.get("pos_scaling_factor", factor)
    if (kind, factor) != ("linear", 1) and wanted != factor and "pos_scaling_type" not in overrides:
        raise ValueError(
            f"the pretrained model is scaled already, {kind!r} by {factor}, and pos_scaling_factor {wanted} would "
            f"replace that, not multiply it. Give the whole factor, together with `pos_scaling_type: {kind}`."
        )


def _check_fit(keys: Keys, decoder: Decoder, advice: str) -> None:
    ours, theirs = decoder.config, config_of(keys)
    if ours.moe and theirs.moe:
        theirs.moe.moe_implementation = ours.moe.moe_implementation
    if ours.share_embedding_weights and not theirs.share_embedding_weights:
        raise ValueError("share_embedding_weights would drop the pretrained head. Set it to false.")
    try:
        check_shapes(
            expected_weights(theirs),
            held_weights({name: each for name, each in decoder.state_dict().items() if _is_base(name)}),
        )
    except ValueError as error:
        raise ValueError(f"{error} {advice}") from None


def allocate(model: nn.Module) -> None:
    """Registration places each in MemoryX, or sends it back to the meta device."""
    made: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            if old not in made:
                made[old] = nn.Parameter(torch.empty_strided(old.shape, old.stride()), old.requires_grad)
            module.register_parameter(name, made[old])


def _is_encoder(config: Any) -> bool:
    """`is_decoder` alone does not tell: GPT-NeoX has it false, and BART's causal model sets it itself."""
    like_bert = type(config) in _hub.library().MODEL_FOR_MASKED_LM_MAPPING or config.model_type == "bert-generation"
    return like_bert and not getattr(config, "is_decoder", True) and not config.is_encoder_decoder


def _transformers(origin: Origin, overrides: Mapping[str, Any]) -> TransformersDecoder:
    transformers, kind = _hub.library(), origin.config["model_type"]
    if type(_hub.config_from(origin.config)) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{origin.source} is a {kind} model, of which transformers has no causal language model.")
    config = overridden(origin.config, overrides)
    if _is_encoder(config):
        raise ValueError(
            f"{origin.source} is a {kind} encoder, whose tokens see the later ones that they are to predict. "
            "Name a causal language model, or set `overrides: {is_decoder: true}`."
        )
    auto, problem = transformers.AutoModelForCausalLM, f"transformers cannot load {origin.source}"
    options = {"dtype": torch.get_default_dtype(), "trust_remote_code": False}
    if nn.ParameterList([torch.empty(1)])[0].is_meta:
        return TransformersDecoder(_hub.attempt(problem, lambda: auto.from_config(config, **options)), origin)
    _hub.read_weights(origin.source)  # Its errors are clearer.
    options |= {"config": config, "use_safetensors": True, "output_loading_info": True}
    lm, report = _hub.attempt(problem, lambda: auto.from_pretrained(origin.source, **options))
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{origin.source} lacks {len(missing)} weights of a {type(lm).__name__}, such as {missing[0]}, which would "
            "start at random. Name a causal language model, and leave out overrides that add weights."
        )
    return TransformersDecoder(lm.train(), origin)
