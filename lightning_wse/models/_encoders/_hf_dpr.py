"""DPR, to and from transformers' form.

There each encoder is a class of its own. One file can serve both, since each takes only the weights under its name.
"""

from collections.abc import Mapping
from typing import Any

from lightning_wse._checks import check_choice
from lightning_wse.models._deferred import Weights
from lightning_wse.models._encoders import _hf_layout as common
from lightning_wse.models._encoders._dpr import DPRModel
from lightning_wse.models._exchange import Keys
from lightning_wse.models._hf import _hub

_TOWERS = {"question_encoder": "DPRQuestionEncoder", "ctx_encoder": "DPRContextEncoder"}


def read(config: Mapping[str, Any], name: str | None) -> tuple[str, Keys]:
    """A file with one encoder gives a model that uses it for questions and contexts alike."""
    check_choice("The model for a dpr file", name or "dpr", ["dpr"])
    theirs = _hub.config_from(config)
    common.refuse(theirs, projection_dim=0)
    return "dpr", {"encoder": common.bert_keys(theirs), "use_biencoder": len(_towers_in(config)) == 2}


def write(name: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    ours = common.skeleton(DPRModel, keys).config
    common.require(_TOWERS["question_encoder"], "pooler_type", ours.pooler_type, "cls")
    questions, contexts = (
        common.bert_config(tower, architecture, mask_padding_in_positional_embed=False)
        for tower, architecture in zip(ours.towers(), _TOWERS.values(), strict=True)
    )
    if unlike := [key for key in questions if questions[key] != contexts[key]]:
        raise ValueError(f"one config must describe both encoders, but their {unlike[0]} differs.")
    return common.completed(questions, "dpr", *_TOWERS.values())


def to_ours(weights: Weights, config: Mapping[str, Any], name: str) -> Weights:
    return _layout(read(config, name)[1], _towers_in(config)).to_ours(common.respelled(weights, "bert_model"))


def to_theirs(weights: Weights, name: str, keys: Mapping[str, Any]) -> Weights:
    write(name, keys)
    return _layout(keys, [*_TOWERS]).to_theirs(weights)


def _towers_in(config: Mapping[str, Any]) -> list[str]:
    classes = config.get("architectures") or []
    if not (found := [tower for tower, each in _TOWERS.items() if each in classes]):
        raise ValueError(f"architectures is {classes}, and only {' and '.join(_TOWERS.values())} can be read.")
    return found


def _layout(keys: Mapping[str, Any], towers: list[str]) -> common.Layout:
    body: dict[str, str] = {}
    for tower in towers:
        body |= common.under(f"model.{tower}", f"{tower}.bert_model", common.BERT_BODY)
    return common.Layout(common.skeleton(DPRModel, keys), body, {})
