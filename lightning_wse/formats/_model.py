"""A model from any source, as its description and weights that are read when their turn comes."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_wse.models import _exchange, _family_keys
from lightning_wse.models._deferred import Weights, cast, check_shapes, derived, held_weights
from lightning_wse.models._description import Adapter, Description
from lightning_wse.models._dpo import policy_in
from lightning_wse.models._dtypes import widened
from lightning_wse.models._hf import _hub
from lightning_wse.models._hf._families import native_keys
from lightning_wse.models._hf._layout import to_ours
from lightning_wse.models._keys import HEAD, TABLE, config_of, expected_weights


@dataclasses.dataclass(frozen=True)
class Model:
    """The weights have the names that they have in our decoder or other model, or in the transformers model."""

    description: Description
    weights: Weights


def from_hugging_face(
    name: str, *, native: bool = False, dtype: torch.dtype | None = None, family: str | None = None
) -> Model:
    """It is plain already. ``dtype`` is for the stored weights, so a norm that gains 1 here keeps its small part."""
    origin = _hub.read_origin(name)
    try:
        if native and _exchange.read(origin.config, family) is None:
            native_keys(origin.config)  # A refusal comes before the download.
        weights = _hub.read_weights(origin.source)
        model = Model(Description(False, origin.config, origin=origin), cast(weights, dtype) if dtype else weights)
        return as_native(model, family) if native else model
    except ValueError as error:
        raise ValueError(str(error) if origin.source in str(error) else f"{name}: {error}") from None


def from_state(description: Description, state: Mapping[str, Any]) -> Model:
    """With or without the prefix of the module around the decoder."""
    weights = held_weights(policy_in(state))
    if description.family:
        own = _expected(description)
        spellings = [weights, {name.removeprefix("model."): each for name, each in weights.items()}]
        spellings.append({f"model.{name}": each for name, each in weights.items()})
        return Model(description, max(spellings, key=lambda each: len(each.keys() & own.keys())))
    for prefix in ("model.",) if description.native else ("model.lm.", "lm."):
        weights = {name.removeprefix(prefix): each for name, each in weights.items()}
    return Model(description, weights)


def _expected(description: Description) -> Weights:
    if description.family:
        return held_weights(_family_keys.skeleton(description.family, description.config).state_dict())
    return expected_weights(config_of(description.config))


def absent(model: Model) -> Weights:
    """The weights of a native model's head, if it has come without one."""
    return {name: each for name, each in _expected(model.description).items() if name not in model.weights}


def as_native(model: Model, family: str | None = None) -> Model:
    """``family`` asks for another head on an encoder."""
    if model.description.native:
        return model
    config = model.description.config
    if found := _exchange.read(config, family):
        ours = _family_keys.skeleton(*found)
        keys, weights = _family_keys.keys_of(ours), _exchange.to_ours(model.weights, config, found[0])
        description = dataclasses.replace(model.description, native=True, config=keys, family=found[0])
        return Model(description, _exchange.fitted(weights, held_weights(ours.state_dict())))
    keys = native_keys(config)
    return Model(dataclasses.replace(model.description, native=True, config=keys), to_ours(model.weights, config))


def check_against_config(model: Model) -> None:
    """Of transformers' form. Only for the native families is it known which weights a file must have."""
    try:
        _exchange.read(model.description.config) or native_keys(model.description.config)
    except ValueError:
        return
    as_native(model)


def plain(model: Model) -> Model:
    """The same function, with sparsity masks applied and adapters merged."""
    description, weights = model.description, dict(model.weights)
    config = dict(description.config)
    for name in [name for name in weights if name.endswith("_mask") and name.removesuffix("_mask") in weights]:
        weight = name.removesuffix("_mask")
        weights[weight] = derived(Tensor.mul, weights[weight], weights.pop(name))
    adapted = [name.removesuffix(".lora_A") for name in weights if name.endswith(".lora_A")]
    for layer in adapted:
        if layer not in description.adapters:
            raise ValueError(
                f"{layer} has LoRA adapters, but their settings are not stored. "
                "Give --config with the file that has the run's lora_params."
            )
        parts = [weights.pop(f"{layer}.{name}", None) for name in ("weight", "lora_A", "lora_B")]
        if None in parts:
            raise ValueError(f"{layer} has lora_A, but lacks its weight or lora_B.")
        weights[f"{layer}.weight"] = derived(
            functools.partial(_merged, description.adapters[layer]), *filter(None, parts)
        )
    if not description.native:
        return _with_their_ties(Description(False, config, origin=description.origin), weights, adapted)
    if description.family:
        return _of_family(dataclasses.replace(description, adapters={}), weights, adapted)
    # Each of the two has adapters of its own.
    if {TABLE, HEAD} & {f"{layer}.weight" for layer in adapted}:
        config["share_embedding_weights"] = False
    expected = expected_weights(config_of(config))
    weights = _tied(weights, expected)
    check_shapes(weights, expected)
    return Model(Description(True, config, origin=description.origin), {name: weights[name] for name in expected})


def _tied(weights: Weights, expected: Weights) -> Weights:
    """Model Zoo saves a shared weight under each name, and some tools under only one."""
    first = {each: weights[name] for name, each in reversed(expected.items()) if name in weights}
    return weights | {name: first[each] for name, each in expected.items() if each in first}


def _of_family(description: Description, weights: Weights, adapted: list[str]) -> Model:
    """It may lack its head, as the pretrained model did that it was converted from."""
    expected = _expected(description)
    for name in (f"{layer}.weight" for layer in adapted):
        if sum(each is expected.get(name) for each in expected.values()) > 1:
            raise ValueError(
                f"{name} is shared between layers, so its LoRA adapters cannot be merged. Leave those layers out of "
                "target_modules, or do not share the weight."
            )
    weights = _tied(weights, expected)
    _exchange.fitted(weights, expected)
    present = {name: each for name, each in expected.items() if name in weights}
    check_shapes(weights, present)
    return Model(description, {name: weights[name] for name in present})


def _merged(adapter: Adapter, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    left, right = (a.T, b.T) if adapter.transposed else (b, a)
    wide = widened(weight)
    return wide.addmm(left.to(wide.dtype), right.to(wide.dtype), alpha=adapter.scale).to(weight.dtype)


def _with_their_ties(description: Description, weights: Weights, adapted: list[str]) -> Model:
    """A .mdl file has a copy of a tied weight under each name, so the ties are taken from the architecture."""
    config = _hub.config_from(description.config)
    ties = _hub.skeleton(config).all_tied_weights_keys
    if {*ties, *ties.values()} & {f"{layer}.weight" for layer in adapted}:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        return Model(dataclasses.replace(description, config=_hub.config_data(config)), weights)
    return Model(description, {name: each for name, each in weights.items() if ties.get(name) not in weights})
