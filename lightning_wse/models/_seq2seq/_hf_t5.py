"""T5 to and from transformers' `T5ForConditionalGeneration`."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_wse._checks import check_choice
from lightning_wse.models._deferred import Deferred, Weights, check_shapes, derived, held_weights
from lightning_wse.models._dtypes import widened
from lightning_wse.models._hf import _hub
from lightning_wse.models._hf._family import ACTIVATIONS, DOWN, GATE, GATED_ACTIVATIONS, UP
from lightning_wse.models._seq2seq._config import T5Config
from lightning_wse.models._seq2seq._network import EncoderDecoder

# Their key for each of ours that means the same.
_SAME = {
    **{key: key for key in ("d_model", "d_kv", "d_ff", "num_heads", "dropout_rate", "layer_norm_epsilon")},
    **{key: key for key in ("relative_attention_num_buckets", "relative_attention_max_distance")},
    **{key: key for key in ("initializer_factor", "decoder_start_token_id", "eos_token_id", "pad_token_id")},
    "src_vocab_size": "vocab_size",
    "encoder_num_hidden_layers": "num_layers",
    "decoder_num_hidden_layers": "num_decoder_layers",
}
# Our keys that they have no say in.
_FIXED = {
    "norm_type": "rmsnorm",
    "position_embedding_type": "relative",
    "use_pre_encoder_decoder_layer_norm": True,
    "use_projection_bias_in_attention": False,
    "use_ffn_bias": False,
    "share_encoder_decoder_embedding": True,
}
_TABLE, _HEAD = "shared.weight", "lm_head.weight"
# Older files hold this table, which no T5 reads.
_UNUSED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"


def read(config: Mapping[str, Any], name: str | None) -> tuple[str, dict[str, Any]]:
    check_choice("The name of a T5 model", name or "t5", ("t5", "transformer"))
    theirs = _hub.config_from(config)
    activations = GATED_ACTIVATIONS if theirs.is_gated_act else ACTIVATIONS
    if theirs.dense_act_fn not in activations:
        raise ValueError(f"our T5 cannot express dense_act_fn={theirs.dense_act_fn!r}.")
    # transformers 5 says that every T5 is tied, and keeps what the file said as `scale_decoder_outputs`.
    is_tied = config.get("scale_decoder_outputs", config.get("tie_word_embeddings")) is not False
    return name or "t5", {key: getattr(theirs, each, None) for key, each in _SAME.items()} | {
        "encoder_nonlinearity": activations[theirs.dense_act_fn],
        "share_embedding_weights": is_tied,
        "mlm_loss_scaling": "num_masked",
    }


def write(name: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    ours = _exportable(keys)
    activation, is_gated = _their_activation(ours.encoder_nonlinearity)
    # `gated-gelu` is their name for the tanh form, so the exact form goes by its other name.
    projection = "gated-" * is_gated + ("gelu" if is_gated and activation == "gelu_new" else activation)
    return {theirs: getattr(ours, key) for key, theirs in _SAME.items()} | {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        "vocab_size": ours.encoder.vocab_size,
        "num_decoder_layers": ours.decoder.layers,
        "initializer_factor": float(ours.initializer_factor),
        "layer_norm_epsilon": float(ours.layer_norm_epsilon),
        "feed_forward_proj": projection,
        "dense_act_fn": activation,
        "is_gated_act": is_gated,
        "tie_word_embeddings": ours.share_embedding_weights,
        "scale_decoder_outputs": ours.share_embedding_weights,
    }


def to_ours(weights: Weights, config: Mapping[str, Any], name: str) -> Weights:
    ours, found = T5Config(**read(config, name)[1]), dict(weights)
    found.pop(_UNUSED, None)
    copies = [_TABLE, "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"]
    copies += [_HEAD] * ours.share_embedding_weights
    if tables := {each: found.pop(each) for each in copies if each in found}:
        (first, table), *others = tables.items()
        for other in (each for each, copy in others if not torch.equal(copy.load(), table.load())):
            raise ValueError(f"the config ties {other} to {first}, but their values differ. Correct the config.")
        found[_TABLE] = table
        if not ours.share_embedding_weights:
            # Without one, transformers reads the table. A copy gives the same logits, and then trains by itself.
            found.setdefault(_HEAD, derived(torch.clone, table))
    names, expected = _names(ours), _expected(ours)
    check_shapes(found, {theirs: expected[own] for own, theirs in names.items()})
    return {own: found[theirs] for own, theirs in names.items()}


def to_theirs(weights: Weights, name: str, keys: Mapping[str, Any]) -> Weights:
    """Factors that transformers does not have, such as muP's, move into the weights."""
    ours = _exportable(keys)
    check_shapes(weights, _expected(ours))
    found = {theirs: weights[own] for own, theirs in _names(ours).items()}
    # What transformers makes of a tied head: its own factor, and the one that the table now holds.
    theirs = ours.d_model**-0.5 * ours.embeddings_scale if ours.share_embedding_weights else 1.0
    factors = {_TABLE: ours.embeddings_scale, "decoder.final_layer_norm.weight": ours.logits_scale / theirs}
    for key in (key for key in found if key.endswith(".q.weight")):
        factors[key] = (ours.encoder if key.startswith("encoder") else ours.decoder).attention_scale
    return found | {key: _times(found[key], factor) for key, factor in factors.items() if factor != 1}


def _times(weight: Deferred, factor: float) -> Deferred:
    return derived(functools.partial(_product, factor), weight)


def _product(factor: float, weight: Tensor) -> Tensor:
    return widened(weight) * factor


def _exportable(keys: Mapping[str, Any]) -> T5Config:
    ours = T5Config(**keys)
    found = vars(ours) | {"use_ffn_bias": ours.has_ffn_bias, "decoder_nonlinearity": ours.decoder.nonlinearity}
    needed = _FIXED | {"decoder_nonlinearity": ours.encoder_nonlinearity}
    if wrong := [f"{key}={found[key]!r} (only {only!r})" for key, only in needed.items() if found[key] != only]:
        raise ValueError(f"transformers' T5 cannot express {', '.join(wrong)}.")
    return ours


def _their_activation(nonlinearity: str) -> tuple[str, bool]:
    """And whether it is gated."""
    gated = {"geglu_tanh": "gelu_new", "geglu": "gelu_python", "swiglu": "silu", "reglu": "relu", "liglu": "linear"}
    if nonlinearity in gated:
        return gated[nonlinearity], True
    for theirs in (theirs for theirs, ours in ACTIVATIONS.items() if nonlinearity in (ours, theirs)):
        return theirs, False
    raise ValueError(f"transformers' T5 cannot express encoder_nonlinearity={nonlinearity!r}.")


def _expected(config: T5Config) -> Weights:
    with torch.device("meta"):
        return held_weights(EncoderDecoder(config).state_dict(prefix="model."))


def _names(config: T5Config) -> dict[str, str]:
    """Their name for each of our weights."""
    is_gated = config.encoder_nonlinearity in GATED_ACTIVATIONS.values()
    dense = {GATE: "wi_0", UP: "wi_1", DOWN: "wo"} if is_gated else {UP: "wi", DOWN: "wo"}
    names = {"lm_head": "shared" if config.share_embedding_weights else "lm_head"}
    for stack, side in (("encoder", config.encoder), ("decoder", config.decoder)):
        biases = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
        names[f"{stack}_embeddings.word_embeddings"] = "shared"
        names[f"{stack}_embeddings.position_embed_helper.relative_attention_bias"] = biases
        names[f"{stack}.norm"] = f"{stack}.final_layer_norm"
        branches = [_attention("self_attn", "SelfAttention")]
        branches += [_attention("multihead_attn", "EncDecAttention")] * (stack == "decoder")
        branches += [{ours: f"DenseReluDense.{theirs}" for ours, theirs in dense.items()}]
        for index in range(side.layers):
            for place, layers in enumerate(branches):
                for ours, theirs in (layers | {f"norm{place + 1}": "layer_norm"}).items():
                    names[f"{stack}.layers.{index}.{ours}"] = f"{stack}.block.{index}.layer.{place}.{theirs}"
    return {f"model.{ours}.weight": f"{theirs}.weight" for ours, theirs in names.items()}


def _attention(ours: str, theirs: str) -> dict[str, str]:
    return {f"{ours}.proj_{each}_dense_layer": f"{theirs}.{each[0]}" for each in ("q", "k", "v", "output")}
