"""How the families other than decoders pass to and from transformers' form."""

import importlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, cast

from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lightning_wse.models._deferred import Deferred, Weights, check_shapes, held_weights
from lightning_wse.models._family_keys import Keys, built, overridden, skeleton
from lightning_wse.models._hf import _hub
from lightning_wse.models._origin import Origin
from lightning_wse.models._zoo_model import ZooModel

_HEAD = re.compile(r"(^|\.)(classifier|qa_outputs|pooler|bert_mlm_head|bert_cls_head)\.")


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


def read(config: Mapping[str, Any], name: str | None = None) -> tuple[str, Keys] | None:
    """Our name and keys for transformers' config. None if it is of none of these families."""
    kind = config["model_type"]
    names = [name for each in FAMILIES if kind in each.model_types for name in each.names]
    names += ["dpr"] * ("bert" in names)  # Both of a retriever's encoders then start as that one.
    if name is not None and name not in names:
        advice = f"Choose from {', '.join(names)}." if names else "It has no choice of heads, so leave that out."
        raise ValueError(f"architecture: a {kind} model cannot become {name!r}. {advice}")
    exchange = exchange_for(model_type=kind)
    return None if exchange is None else exchange.read(config, name)


def load_family(pretrained: str, name: str | None, overrides: Mapping[str, Any]) -> nn.Module:
    """Each weight is read straight into its place. Where parameters come out on the meta device, none is read."""
    origin = _hub.read_origin(str(pretrained))
    if (found := read(origin.config, name)) is None:
        raise ValueError(f"{pretrained} is a {origin.config['model_type']} model. Use PretrainedModel.")
    name, own = found
    keys = overridden(own, overrides)
    if overrides:
        before = held_weights(skeleton(name, own).state_dict())
        try:
            check_change(before, held_weights(skeleton(name, keys).state_dict()))
        except ValueError as error:
            raise ValueError(f"overrides: {error}") from None
    model = built(name, keys)
    fill(model, name, origin)
    return model


def check_change(before: Weights, after: Weights) -> None:
    """Of a model with the pretrained one's keys, and one with the user's."""
    first: dict[Deferred, str] = {}
    for name in fitted(before, after).keys() & before.keys():
        if before[other := first.setdefault(after[name], name)] is not before[name]:
            raise ValueError(f"sharing {min(name, other)} with {max(name, other)} would drop pretrained weights.")


def fill(model: ZooModel, name: str, origin: Origin) -> None:
    model._origin = origin
    if all(each.is_meta for each in model.parameters()):
        return
    own = {key: each for key, each in model.state_dict().items() if not key.endswith((".lora_A", ".lora_B"))}
    expected = held_weights(own)
    weights = fitted(to_ours(_hub.read_weights(origin.source), origin.config, name), expected)
    for key in {expected[key]: key for key in weights}.values():
        if not own[key].is_meta:
            own[key].copy_(weights[key].load())
    if fresh := [key for key in own if key not in weights and not own[key].is_meta]:
        rank_zero_warn(f"{origin.source} has nothing that fits these weights, which start fresh: {', '.join(fresh)}.")


def to_ours(stored: Weights, config: Mapping[str, Any], name: str) -> Weights:
    exchange = exchange_for(model_type=config["model_type"])
    assert exchange is not None
    return exchange.to_ours(stored, config, name)


def fitted(found: Weights, expected: Weights) -> Weights:
    """What ``found`` has for a model. Only a head may be absent, spare or of another shape, and is then left out."""
    by_tie = {expected[name]: each for name, each in found.items() if name in expected}
    weights = {name: found.get(name, by_tie[each]) for name, each in expected.items() if each in by_tie}
    check_shapes(
        *({name: each[name] for name in each if not _HEAD.search(name)} for each in (found | weights, expected))
    )
    return {name: each for name, each in weights.items() if each.shape == expected[name].shape}
