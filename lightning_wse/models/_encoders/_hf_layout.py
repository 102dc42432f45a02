"""What the exchanges of the encoders share: the body's keys, and the moving of weights by name."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from lightning_wse.models._deferred import Weights, check_shapes, held, held_weights
from lightning_wse.models._encoders._config import EncoderConfig
from lightning_wse.models._exchange import Keys
from lightning_wse.models._hf import _hub
from lightning_wse.models._hf._family import ACTIVATIONS, BIASES, DOWN, OUT, POSITIONS, QKV, TABLE, UP
from lightning_wse.models._zoo_model import ZooModel

SEGMENTS = "embedding_layer.segment_embeddings"
POOLER = "pooler.pooler.ffn.0.linear_layer"
MLM_DENSE = "model.bert_mlm_head.mlm_transform.ffn.ffn.0.linear_layer"
MLM_NORM = "model.bert_mlm_head.mlm_transform.ln"
MLM_OUTPUT = "model.bert_mlm_head.classifier.ffn.0.linear_layer"
# Their name for each layer of the body. A block's number goes between the braces.
BERT_BODY = {
    TABLE: "embeddings.word_embeddings",
    POSITIONS: "embeddings.position_embeddings",
    SEGMENTS: "embeddings.token_type_embeddings",
    "embed_ln_f": "embeddings.LayerNorm",
    **{
        f"transformer_encoder.layers.{{}}.{ours}": f"encoder.layer.{{}}.{theirs}"
        for ours, theirs in {
            **dict(zip(QKV, (f"attention.self.{each}" for each in ("query", "key", "value")), strict=True)),
            OUT: "attention.output.dense",
            "norm1": "attention.output.LayerNorm",
            UP: "intermediate.dense",
            DOWN: "output.dense",
            "norm2": "output.LayerNorm",
        }.items()
    },
}
_SAME = {
    **{name: name for name in ("vocab_size", "hidden_size", "num_hidden_layers", "initializer_range")},
    "num_heads": "num_attention_heads",
    "filter_size": "intermediate_size",
    "layer_norm_epsilon": "layer_norm_eps",
    "dropout_rate": "hidden_dropout_prob",
    "attention_dropout_rate": "attention_probs_dropout_prob",
}
_OLD_KINDS = {"gamma": "weight", "beta": "bias"}


def body_keys(theirs: Any, offsets_positions: bool) -> Keys:
    """``theirs`` is a config of transformers."""
    refuse(theirs, is_decoder=False, add_cross_attention=False)
    keys = {ours: getattr(theirs, name) for ours, name in _SAME.items()}
    keys |= {"pad_token_id": theirs.pad_token_id or 0, "max_position_embeddings": theirs.max_position_embeddings}
    if offsets_positions:
        keys["mask_padding_in_positional_embed"] = True
        keys["max_position_embeddings"] -= keys["pad_token_id"] + 1
    return keys


def bert_keys(theirs: Any) -> Keys:
    refuse(theirs, position_embedding_type="absolute")
    if theirs.hidden_act not in ACTIVATIONS:
        raise ValueError(f"the native encoder cannot express hidden_act={theirs.hidden_act!r}.")
    own = {"encoder_nonlinearity": ACTIVATIONS[theirs.hidden_act], "num_segments": theirs.type_vocab_size}
    return body_keys(theirs, theirs.model_type == "roberta") | own | {"pooler_nonlinearity": "tanh"}


def classifier_keys(theirs: Any, dropout: float) -> Keys:
    usual = "regression" if theirs.num_labels == 1 else "single_label_classification"
    return {"num_labels": theirs.num_labels, "problem_type": theirs.problem_type or usual, "task_dropout": dropout}


def refuse(theirs: Any, **supported: Any) -> None:
    for key, expected in supported.items():
        if (value := getattr(theirs, key, None)) is not None and value != expected:
            raise ValueError(f"the native encoder cannot express {key}={value!r}.")


def require(architecture: str, key: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        raise ValueError(f"{architecture} cannot express {key}={value!r}; it needs {supported[0]!r}.")


def body_config(ours: EncoderConfig, architecture: str, **needed: Any) -> Keys:
    """``needed`` is the values of further keys of ours that the architecture has no say in."""
    resolved = ours.resolved()
    needed |= dict.fromkeys(BIASES, True) | {"mup_base_hidden_size": None, "attention_logit_softcapping": None}
    needed |= {"attention_type": "scaled_dot_product", "attention_logits_alpha": 1, "embeddings_scale": 1}
    for key, value in (needed | {"scale_qk_dot_by_layer_idx": False}).items():
        require(architecture, key, getattr(ours, key), value)
    require(architecture, "scale_qk_dot_by_d", ours.scale_qk_dot_by_d, False, None)
    require(architecture, "attention_inner_dim", ours.attention_inner_dim, ours.hidden_size, None)
    require(architecture, "num_kv_groups", resolved.num_kv_groups, ours.num_heads)
    config = {name: getattr(resolved, key) for key, name in _SAME.items()}
    # transformers checks types, and a recipe may say 0 for 0.0.
    config |= {name: float(value) for name, value in config.items() if "dropout" in name}
    positions = ours.max_position_embeddings + ours.first_position
    return config | {"max_position_embeddings": positions, "pad_token_id": ours.pad_token_id}


def bert_config(ours: EncoderConfig, architecture: str, **needed: Any) -> Keys:
    needed |= {"norm_first": False, "embedding_layer_norm": True, "use_final_layer_norm": False}
    config = body_config(ours, architecture, position_embedding_type="learned", **needed)
    activation = "silu" if ours.encoder_nonlinearity == "swish" else ours.encoder_nonlinearity
    require(architecture, "encoder_nonlinearity", activation, *ACTIVATIONS.values())
    hidden_act = next(theirs for theirs, each in ACTIVATIONS.items() if each == activation)
    return config | {"hidden_act": hidden_act, "type_vocab_size": ours.segments or 2}


def completed(config: Keys, model_type: str, *architectures: str) -> Keys:
    return _hub.config_data(_hub.config_from(config | {"model_type": model_type, "architectures": [*architectures]}))


def skeleton(kind: Callable[..., ZooModel], keys: Mapping[str, Any]) -> ZooModel:
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Whoever builds the model gets them.
        return kind(**keys)


def respelled(stored: Weights, base: str) -> Weights:
    """As today's transformers names the weights of a model with a head."""
    result = {}
    for name, each in stored.items():
        layer, _, kind = name.rpartition(".")
        prefix = f"{base}." if name.startswith(("embeddings.", "encoder.", "pooler.")) else ""
        result[f"{prefix}{layer}.{_OLD_KINDS.get(kind, kind)}"] = each
    return result


class Layout(NamedTuple):
    """Their name for each of a model's layers, or for a single weight."""

    model: ZooModel
    # A file must have these, and may lack the heads.
    body: Mapping[str, str]
    heads: Mapping[str, str]

    def to_ours(self, stored: Weights) -> Weights:
        expected = held_weights(self.model.state_dict())
        body, heads = _links(expected, self.body), _links(expected, self.heads)
        links = body | {ours: theirs for ours, theirs in heads.items() if theirs in stored}
        # A block that the config does not count, say, would be lost in silence.
        blocks = tuple({each.partition(".layer.")[0] + ".layer." for each in body.values() if ".layer." in each})
        present = {
            name: each
            for name, each in stored.items()
            if name in links.values() or (name.startswith(blocks) and not name.endswith(".inv_freq"))
        }
        check_shapes(present, {theirs: expected[ours] for ours, theirs in links.items()})
        sources: dict[object, str] = {}
        for ours, theirs in links.items():
            first = sources.setdefault(expected[ours], theirs)
            if first != theirs and not torch.equal(stored[first].load(), stored[theirs].load()):
                raise ValueError(f"tie_word_embeddings is true, but {theirs} differs from {first}. Set it to false.")
        # New objects, since one weight of the file may start two that then train apart.
        found = {each: dataclasses.replace(stored[theirs]) for each, theirs in sources.items()}
        return {name: found[each] for name, each in expected.items() if each in found}

    def to_theirs(self, weights: Weights) -> Weights:
        expected = held_weights(self.model.state_dict())
        check_shapes(weights, expected)
        body = _links(expected, self.body)
        in_body = {expected[ours] for ours in body}
        heads = {ours: theirs for ours, theirs in _links(expected, self.heads).items() if expected[ours] not in in_body}
        result = {theirs: dataclasses.replace(weights[ours]) for ours, theirs in (body | heads).items()}
        for ours, theirs in self.body.items():
            if ours.endswith(SEGMENTS) and f"{ours}.weight" not in expected:
                # transformers' BERT always has this table. Zeros add nothing.
                like = weights[f"{ours.removesuffix(SEGMENTS)}{TABLE}.weight"]
                result[f"{theirs}.weight"] = held(torch.zeros(2, like.shape[1], dtype=like.dtype, device="cpu"))
        return result


def under(ours: str, theirs: str, layers: Mapping[str, str]) -> dict[str, str]:
    return {f"{ours}.{key}": f"{theirs}.{value}" for key, value in layers.items()}


def _links(weights: Weights, layers: Mapping[str, str]) -> dict[str, str]:
    links = {}
    for name in weights:
        block = re.search(r"(?<=\.layers\.)\d+", name)
        layer, _, kind = (name.replace(f".layers.{block[0]}", ".layers.{}") if block else name).rpartition(".")
        if name in layers:
            links[name] = layers[name]
        elif layer in layers:
            links[name] = f"{layers[layer].format(block and block[0])}.{kind}"
    return links
