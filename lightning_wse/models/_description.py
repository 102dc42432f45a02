"""What a checkpoint says about its model, so that it can be converted without the recipe."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from lightning_wse._checks import wrong_version
from lightning_wse.models import _family_keys
from lightning_wse.models._decoder import Decoder
from lightning_wse.models._hf._hub import config_data
from lightning_wse.models._keys import keys_of
from lightning_wse.models._origin import Origin
from lightning_wse.models._transformers_decoder import TransformersDecoder
from lightning_wse.models._zoo_model import ZooModel

KEY = "wse_model"
VERSION = 1


class Adapter(NamedTuple):
    scale: float
    transposed: bool


@dataclasses.dataclass(frozen=True)
class Description:
    """``config`` has our model's keys if ``native``, and otherwise transformers'. Layers are named as in either."""

    native: bool
    config: dict[str, Any]
    adapters: dict[str, Adapter] = dataclasses.field(default_factory=dict)
    origin: Origin | None = None
    # The registry's name for a model of ours that is no decoder. Its weights keep their whole names.
    family: str | None = None

    @property
    def prefix(self) -> str:
        """Of the weights' names in a checkpoint."""
        return "" if self.family else "model." if self.native else "model.lm."

    def entry(self) -> dict[str, Any]:
        data = {
            "implementation": "native" if self.native else "transformers",
            "config": self.config,
            "adapters": {name: each._asdict() for name, each in self.adapters.items()},
            "origin": self.origin and self.origin._asdict(),
            **({"family": self.family} if self.family else {}),
        }
        # As text, since a .mdl file would take a dataset for each value.
        return {"version": VERSION, "description": json.dumps(data, default=str)}


def read_entry(checkpoint: Mapping[str, Any]) -> Description | None:
    entry = checkpoint.get(KEY)
    if entry is None:
        return None
    if (found := entry.get("version") if isinstance(entry, Mapping) else None) != VERSION:
        raise ValueError(wrong_version(f"the checkpoint's entry {KEY!r}", found, VERSION))
    try:
        data = json.loads(entry["description"])
        adapters = {name: Adapter(**each) for name, each in data["adapters"].items()}
        origin = data["origin"] and Origin(**data["origin"])
        return Description(data["implementation"] == "native", {**data["config"]}, adapters, origin, data.get("family"))
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"the checkpoint's entry {KEY!r} is damaged ({error!r:.100}). Use another copy.") from None


def decoder_in(module: nn.Module) -> Decoder | TransformersDecoder | None:
    candidates = (module, getattr(module, "model", None))
    return next((each for each in candidates if isinstance(each, Decoder | TransformersDecoder)), None)


def _model_in(module: nn.Module) -> ZooModel | Decoder | TransformersDecoder | None:
    candidates = (module, getattr(module, "model", None))
    ours = (each for each in candidates if isinstance(each, ZooModel) and _family_keys.name_of(type(each)))
    found = next(ours, decoder_in(module))
    # The result of DPO is its policy.
    policy = getattr(found, "policy_model", None)
    return found if policy is None else decoder_in(policy)


def describe(module: nn.Module) -> Description | None:
    decoder = _model_in(module)
    if decoder is None:
        return None
    native = not isinstance(decoder, TransformersDecoder)
    layers: dict[str, Any] = dict((decoder if native else decoder.lm).named_modules())  # type: ignore[union-attr]
    adapters = {
        name: Adapter(each._lora.config.scale, each._lora._transposed)
        for name, each in layers.items()
        if hasattr(each, "_lora")
    }
    if isinstance(decoder, ZooModel):
        family = _family_keys.name_of(type(decoder))
        return Description(True, _family_keys.keys_of(decoder), adapters, decoder._origin, family)
    config = keys_of(decoder.config) if native else config_data(decoder.lm.config)  # type: ignore[union-attr]
    return Description(native, config, adapters, decoder._origin)


def add_entry(checkpoint: dict[str, Any], module: nn.Module) -> None:
    if (description := describe(module)) is not None:
        checkpoint[KEY] = description.entry()


def inherit_origin(module: nn.Module, checkpoint: Mapping[str, Any]) -> None:
    """A model that loads converted weights comes from where they do."""
    decoder = _model_in(module)
    if decoder is not None and (saved := read_entry(checkpoint)) is not None:
        decoder._origin = decoder._origin or saved.origin
