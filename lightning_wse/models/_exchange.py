"""How the families other than decoders pass to and from transformers' form."""

import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, cast

from torch import nn

from lightning_wse.models._deferred import Weights
from lightning_wse.models._hf import _hub

Keys = dict[str, Any]


class Exchange(Protocol):
    """A module with these functions. Each raises ValueError, with the key at fault, where it would not be exact."""

    def read(self, config: Mapping[str, Any], name: str | None) -> tuple[str, Keys]:
        """From transformers' config to a registry name and its keys. ``name`` asks for another head on that body."""

    def write(self, name: str, keys: Mapping[str, Any]) -> dict[str, Any]:
        """transformers' config, with `model_type` and `architectures`."""

    def to_ours(self, weights: Weights, config: Mapping[str, Any], name: str) -> Weights:
        """Under the names of our model's `state_dict`. A head that the file does not have is left out."""

    def to_theirs(self, weights: Weights, name: str, keys: Mapping[str, Any]) -> Weights:
        """What a file of the class that `write` names holds, with each tied weight once."""


class Family(NamedTuple):
    module: str
    model_types: tuple[str, ...]
    names: tuple[str, ...]


_BERTS = (
    "bert",
    "bert/classifier",
    "bert/token_classifier",
    "bert/question_answering",
    "bert/extractive_summarization",
)
FAMILIES = (
    Family("_encoders._hf_bert", ("bert", "roberta"), _BERTS),
    Family("_encoders._hf_esm", ("esm",), ("esm2", "esm2/classification")),
    Family("_encoders._hf_dpr", ("dpr",), ("dpr",)),
    Family("_seq2seq._hf_t5", ("t5",), ("t5", "transformer")),
    Family("_vision._hf_vit", ("vit",), ("vision_transformer",)),
    Family("_multimodal._hf_llava", ("llava",), ("llava",)),
)


def exchange_for(*, model_type: str | None = None, name: str | None = None) -> Exchange | None:
    family = next((each for each in FAMILIES if model_type in each.model_types or name in each.names), None)
    return family and cast(Exchange, importlib.import_module(f"lightning_wse.models.{family.module}"))


def load(pretrained: str, name: str | None = None, **overrides: Any) -> nn.Module:
    """A first form, for the families' tests."""
    from lightning_wse import registry

    origin = _hub.read_origin(str(pretrained))
    exchange = exchange_for(model_type=origin.config["model_type"])
    assert exchange is not None
    name, keys = exchange.read(origin.config, name)
    model: nn.Module = registry.get_model(name)(**keys | overrides)
    own = model.state_dict()
    for key, weight in exchange.to_ours(_hub.read_weights(origin.source), origin.config, name).items():
        own[key].copy_(weight.load())
    return model
