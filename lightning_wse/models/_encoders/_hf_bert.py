"""BERT and RoBERTa, to and from transformers' form."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from lightning_wse._checks import check_choice
from lightning_wse.models._deferred import Weights
from lightning_wse.models._encoders import _heads
from lightning_wse.models._encoders import _hf_layout as common
from lightning_wse.models._encoders._bert import BertForPretraining
from lightning_wse.models._encoders._dpr import DPRModel
from lightning_wse.models._encoders._hf_layout import MLM_DENSE, MLM_NORM, MLM_OUTPUT, POOLER, Layout, require, under
from lightning_wse.models._exchange import Keys
from lightning_wse.models._hf import _hub
from lightning_wse.models._zoo_model import ZooModel

_MODELS: dict[str, Callable[..., ZooModel]] = {
    "bert": BertForPretraining,
    "bert/classifier": _heads.BertForSequenceClassification,
    "bert/token_classifier": _heads.BertForTokenClassification,
    "bert/question_answering": _heads.BertForQuestionAnswering,
    "bert/extractive_summarization": _heads.BertForSummarization,
    "dpr": DPRModel,
}
# How their classes' names end.
_TASKS = {
    "bert/classifier": "ForSequenceClassification",
    "bert/token_classifier": "ForTokenClassification",
    "bert/question_answering": "ForQuestionAnswering",
}
_PRETRAINING = {
    "bert": {
        MLM_DENSE: "cls.predictions.transform.dense",
        MLM_NORM: "cls.predictions.transform.LayerNorm",
        MLM_OUTPUT: "cls.predictions.decoder",
        f"{MLM_OUTPUT}.bias": "cls.predictions.bias",
        f"model.bert_encoder.{POOLER}": "bert.pooler.dense",
        "model.bert_cls_head.classifier.ffn.0.linear_layer": "cls.seq_relationship",
    },
    "roberta": {
        MLM_DENSE: "lm_head.dense",
        MLM_NORM: "lm_head.layer_norm",
        MLM_OUTPUT: "lm_head.decoder",
        f"{MLM_OUTPUT}.bias": "lm_head.bias",
    },
}


def read(config: Mapping[str, Any], name: str | None) -> tuple[str, Keys]:
    name, theirs = name or _name_of(config), _hub.config_from(config)
    check_choice(f"The model for a {theirs.model_type} file", name, _MODELS)
    keys = common.bert_keys(theirs)
    dropout = theirs.hidden_dropout_prob if theirs.classifier_dropout is None else theirs.classifier_dropout
    if name == "bert":
        # Published files of BertForMaskedLM hold the next-sentence head too, so the class does not tell.
        is_roberta = theirs.model_type == "roberta"
        keys["disable_nsp"] = is_roberta or bool(config.get("disable_nsp"))
        keys["share_embedding_weights"] = theirs.tie_word_embeddings
        keys |= {"mlm_nonlinearity": "gelu"} if is_roberta else {}
    elif name == "bert/classifier":
        keys |= common.classifier_keys(theirs, dropout)
    elif name == "bert/token_classifier":
        keys |= {"num_classes": theirs.num_labels, "encoder_output_dropout_rate": dropout}
    return name, {"encoder": keys} if name == "dpr" else keys


def write(name: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    if name != "bert" and name not in _TASKS:
        raise ValueError(f"transformers has no class for {name}, so it cannot be exported.")
    ours = common.skeleton(_MODELS[name], keys).config
    kind = "roberta" if ours.mask_padding_in_positional_embed else "bert"
    pairs = name == "bert" and not ours.disable_nsp
    architecture = kind.title() + _TASKS.get(name, "ForPreTraining" if pairs and kind == "bert" else "ForMaskedLM")
    config = common.bert_config(ours, architecture)
    if name == "bert":
        config["tie_word_embeddings"] = ours.share_embedding_weights
        if kind == "roberta":
            require(architecture, "disable_nsp", ours.disable_nsp, True)
        elif not pairs:
            config["disable_nsp"] = True  # transformers keeps it for `read`.
        activation = "gelu" if kind == "roberta" else ours.encoder_nonlinearity
        require(architecture, "mlm_nonlinearity", ours.mlm_activation, activation)
    elif name == "bert/classifier":
        config |= {"num_labels": ours.num_labels, "problem_type": ours.problem_type}
        config["classifier_dropout"] = ours.task_dropout
    elif name == "bert/token_classifier":
        config |= {"num_labels": ours.num_classes, "classifier_dropout": ours.encoder_output_dropout_rate}
    if pairs or name == "bert/classifier":
        require(architecture, "pooler_nonlinearity", ours.pooler_activation, "tanh")
    return common.completed(config, kind, architecture)


def to_ours(weights: Weights, config: Mapping[str, Any], name: str) -> Weights:
    kind = config["model_type"]
    stored = common.respelled(weights, kind)
    bias, untied_bias = _biases(kind)
    if untied_bias in stored:
        stored[bias] = stored[untied_bias]
    return _layout(name, read(config, name)[1], kind, has_head=_name_of(config) == name).to_ours(stored)


def to_theirs(weights: Weights, name: str, keys: Mapping[str, Any]) -> Weights:
    kind = write(name, keys)["model_type"]
    result = _layout(name, keys, kind, has_head=True).to_theirs(weights)
    if name == "bert" and not keys.get("share_embedding_weights", True):
        bias, untied_bias = _biases(kind)
        result[untied_bias] = dataclasses.replace(result[bias])
    return result


def _biases(kind: str) -> tuple[str, str]:
    """An untied head has both, and uses the second."""
    return _PRETRAINING[kind][f"{MLM_OUTPUT}.bias"], f"{_PRETRAINING[kind][MLM_OUTPUT]}.bias"


def _name_of(config: Mapping[str, Any]) -> str:
    classes = config.get("architectures") or ()
    return next((name for name, end in _TASKS.items() if any(each.endswith(end) for each in classes)), "bert")


def _layout(name: str, keys: Mapping[str, Any], kind: str, has_head: bool) -> Layout:
    """``has_head`` is false for the file of another task, whose head may have the same name and shape."""
    model = common.skeleton(_MODELS[name], keys)
    if name == "dpr":
        towers = (under(f"model.{each}_encoder", kind, common.BERT_BODY) for each in ("question", "ctx"))
        return Layout(model, next(towers) | next(towers), {})
    if name == "bert":
        return Layout(model, under("model.bert_encoder", kind, common.BERT_BODY), _PRETRAINING[kind])
    heads = {f"model.bert.{POOLER}": f"{kind}.pooler.dense"}
    if has_head and (kind, name) == ("roberta", "bert/classifier"):
        heads = {f"model.bert.{POOLER}": "classifier.dense", "model.classifier": "classifier.out_proj"}
    elif has_head:
        heads["model.classifier"] = "qa_outputs" if name == "bert/question_answering" else "classifier"
    return Layout(model, under("model.bert", kind, common.BERT_BODY), heads)
