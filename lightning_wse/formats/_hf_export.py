"""Turns a model into transformers' config and weights. Our factors, such as muP's, are folded into the weights."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_wse.formats._hf_family_export import exported
from lightning_wse.formats._hf_matching import lost_in_training, match
from lightning_wse.formats._model import Model
from lightning_wse.models._config import DecoderConfig
from lightning_wse.models._deferred import Deferred, Weights, cast, derived
from lightning_wse.models._description import Description
from lightning_wse.models._dtypes import widened
from lightning_wse.models._hf._family import POSITIONS, QKV, attention_scale
from lightning_wse.models._hf._layout import is_buffer, to_theirs
from lightning_wse.models._keys import TABLE, config_of, expected_weights


class Export(NamedTuple):
    model: Model
    # What changes nothing in the model's results, but would in further training.
    notices: list[str]


def as_transformers(model: Model, dtype: torch.dtype | None) -> Export:
    """``model`` is plain. Without ``dtype`` it keeps its precision."""
    if not model.description.native:
        weights = {name: each for name, each in model.weights.items() if not is_buffer(name)}
        return Export(Model(model.description, model.weights | cast(weights, dtype)) if dtype else model, [])
    if model.description.family:
        return Export(*exported(model, dtype))
    ours, found = config_of(model.description.config), match(model.description)
    target, dtype = found.target, dtype or model.weights[TABLE].dtype
    if target.moe and ours.moe:
        target.moe.moe_implementation = ours.moe.moe_implementation
    weights = _folded(model.weights, ours, target)
    weights = {name: weights.get(name) or _zeros(each, dtype) for name, each in expected_weights(target).items()}
    theirs = cast(to_theirs(weights, target, found.family.layout(target)), dtype)
    lost = lost_in_training(ours, target)
    notices = [f"{found.family.architecture} has no place for {', '.join(lost)}, which only training uses."] * bool(
        lost
    )
    return Export(Model(Description(False, found.config, origin=model.description.origin), theirs), notices)


def _folded(weights: Weights, ours: DecoderConfig, target: DecoderConfig) -> Weights:
    embeddings = ours.embeddings_scale / target.embeddings_scale
    scaled = ["embedding_ln_f"] if ours.embedding_layer_norm else [TABLE.removesuffix(".weight"), POSITIONS]
    factors = {f"{layer}.{kind}": embeddings for layer in scaled for kind in ("weight", "bias")}
    # The final norm takes the logits' factor, and undoes the table's in a tied head, which therefore stays tied.
    tied = embeddings if ours.share_embedding_weights and not ours.embedding_layer_norm else 1.0
    factors |= dict.fromkeys(("ln_f.weight", "ln_f.bias"), ours.logits_scale / tied)
    factors["lm_head.bias"] = ours.logits_scale
    for index in range(ours.num_hidden_layers):
        names = (f"transformer_decoder.layers.{index}.{QKV[0]}.{kind}" for kind in ("weight", "bias"))
        factors |= dict.fromkeys(names, attention_scale(ours, index) / attention_scale(target, index))
    return weights | {
        name: derived(functools.partial(_times, factor), weights[name])
        for name, factor in factors.items()
        if name in weights and not math.isclose(factor, 1, rel_tol=1e-12)
    }


def _times(factor: float, weight: Tensor) -> Tensor:
    return widened(weight) * factor


def _zeros(like: Deferred, dtype: torch.dtype) -> Deferred:
    return Deferred(like.like.to(dtype), lambda: torch.zeros(like.shape, dtype=dtype, device="cpu"))
