"""ESM-2, to and from transformers' form."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_wse._checks import check_choice
from lightning_wse.models._deferred import Weights, derived, held
from lightning_wse.models._encoders import _hf_layout as common
from lightning_wse.models._encoders._esm2 import Esm2ForPretraining, Esm2ForSequenceClassification
from lightning_wse.models._encoders._hf_layout import MLM_DENSE, MLM_NORM, MLM_OUTPUT, POOLER, Layout, require, under
from lightning_wse.models._exchange import Keys
from lightning_wse.models._hf import _hub
from lightning_wse.models._hf._family import QKV
from lightning_wse.models._rotary import RotaryPositionEmbeddingHelper
from lightning_wse.models._zoo_model import ZooModel

_MODELS: dict[str, Callable[..., ZooModel]] = {
    "esm2": Esm2ForPretraining,
    "esm2/classification": Esm2ForSequenceClassification,
}
_CLASSES = {"esm2": "EsmForMaskedLM", "esm2/classification": "EsmForSequenceClassification"}
_BODY = {ours: theirs for ours, theirs in common.BERT_BODY.items() if ours != common.SEGMENTS} | {
    "embed_ln_f": "embeddings.layer_norm",
    "transformer_encoder.layers.{}.norm1": "encoder.layer.{}.attention.LayerNorm",
    "transformer_encoder.layers.{}.norm2": "encoder.layer.{}.LayerNorm",
    "transformer_encoder.norm": "encoder.emb_layer_norm_after",
}
_MLM_HEAD = {
    MLM_DENSE: "lm_head.dense",
    MLM_NORM: "lm_head.layer_norm",
    MLM_OUTPUT: "lm_head.decoder",
    f"{MLM_OUTPUT}.bias": "lm_head.bias",
}
_CLASSIFIER = {f"model.bert.{POOLER}": "classifier.dense", "model.classifier": "classifier.out_proj"}


def read(config: Mapping[str, Any], name: str | None) -> tuple[str, Keys]:
    theirs = _hub.config_from(config)
    name = name or next((k for k, each in _CLASSES.items() if each in (theirs.architectures or ())), "esm2")
    check_choice("The model for an esm file", name, _MODELS)
    common.refuse(theirs, is_folding_model=False)
    if not (rotates := theirs.position_embedding_type == "rotary"):
        common.refuse(theirs, position_embedding_type="absolute")
    keys = common.body_keys(theirs, offsets_positions=not rotates) | {
        "embedding_layer_norm": bool(theirs.emb_layer_norm_before),
        "embedding_dropout_rate": 0.0,
        "use_final_layer_norm": True,
        "token_dropout": bool(theirs.token_dropout),
        "mask_token_id": theirs.mask_token_id,
    }
    if rotates:
        head_size = theirs.hidden_size // theirs.num_attention_heads
        keys |= {"position_embedding_type": "rotary", "rotary_dim": head_size, "rope_theta": theirs.rope_theta}
        # `read_origin` adds those that the weights' file has.
        plain = [theirs.rope_theta ** (-channel / head_size) for channel in range(0, head_size, 2)]
        factors = [*map(operator.truediv, config.get("inv_freq") or (), plain)]
        if any(abs(each - 1) > 1e-6 for each in factors):
            keys["rope_frequency_factors"] = factors
    if name == "esm2":
        return name, keys | {"disable_nsp": True, "share_embedding_weights": theirs.tie_word_embeddings}
    return name, keys | common.classifier_keys(theirs, theirs.hidden_dropout_prob)


def write(name: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    model, architecture = common.skeleton(_MODELS[name], keys), _CLASSES[name]
    ours = model.config
    rotates = ours.position_embedding_type == "rotary"
    needed: Keys = {"disable_nsp": True} if name == "esm2" else {}
    needed |= {"norm_first": True, "use_final_layer_norm": True, "encoder_nonlinearity": "gelu"}
    if rotates:
        needed |= {"rotary_dim": ours.hidden_size // ours.num_heads}
        needed |= {"pos_scaling_type": "linear", "pos_scaling_factor": 1}
    else:
        needed |= {"position_embedding_type": "learned", "mask_padding_in_positional_embed": True}
    config = common.body_config(ours, architecture, **needed) | {
        "position_embedding_type": "rotary" if rotates else "absolute",
        "rope_theta": float(ours.rope_theta),
        "inv_freq": next(
            (each.frequencies for each in model.modules() if isinstance(each, RotaryPositionEmbeddingHelper)), None
        ),
        "emb_layer_norm_before": ours.embedding_layer_norm,
        "token_dropout": ours.token_dropout,
        "mask_token_id": ours.mask_token_id,
    }
    require(architecture, "num_segments", ours.segments, 0)
    if name == "esm2":
        require(architecture, "mlm_nonlinearity", ours.mlm_activation, "gelu")
        config["tie_word_embeddings"] = ours.share_embedding_weights
    else:
        require(architecture, "pooler_nonlinearity", ours.pooler_activation, "tanh")
        config |= {"num_labels": ours.num_labels, "problem_type": ours.problem_type}
    return common.completed(config, "esm", architecture)


def to_ours(weights: Weights, config: Mapping[str, Any], name: str) -> Weights:
    keys = read(config, name)[1]
    return _paired(_layout(name, keys).to_ours(common.respelled(weights, "esm")), keys, (2, -1))


def to_theirs(weights: Weights, name: str, keys: Mapping[str, Any]) -> Weights:
    """Without the head that predicts contacts, which is never trained here."""
    frequencies = write(name, keys).get("inv_freq")
    result = _layout(name, keys).to_theirs(_paired(weights, keys, (-1, 2)))
    if frequencies:
        result["esm.rotary_emb.inv_freq"] = held(torch.tensor(frequencies, dtype=torch.float32, device="cpu"))
    return result


def _layout(name: str, keys: Mapping[str, Any]) -> Layout:
    body, heads = ("model.bert_encoder", _MLM_HEAD) if name == "esm2" else ("model.bert", _CLASSIFIER)
    return Layout(common.skeleton(_MODELS[name], keys), under(body, "esm", _BODY), heads)


def _paired(weights: Weights, keys: Mapping[str, Any], grid: tuple[int, int]) -> Weights:
    """Our rotary pairs are neighbours, and theirs the two halves of a head. ``grid`` is how a head's rows lie now."""
    if keys.get("position_embedding_type") != "rotary":
        return weights
    move = functools.partial(_transposed, keys["rotary_dim"], grid)
    return {name: derived(move, each) if QKV[0] in name or QKV[1] in name else each for name, each in weights.items()}


def _transposed(head_size: int, grid: tuple[int, int], rows: Tensor) -> Tensor:
    return rows.unflatten(0, (-1, head_size)).unflatten(1, grid).transpose(1, 2).flatten(0, 2)
