"""Tells when weights go into a model that computes something else with them, which their shapes do not show."""

from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lightning_wse.models._description import Description, describe
from lightning_wse.models._family_keys import settings
from lightning_wse.models._keys import config_of
from lightning_wse.models._traits import INCIDENTAL, differences, factors, traits

# Whoever loads the weights reports their shapes.
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "filter_size", "attention_inner_dim")
_OF_ROPE = ("pos_scaling_type", "pos_scaling_factor", "pos_scaling_extra_args", "max_position_embeddings")
_OF_TRAINING = ("drop", "router_aux_loss_coef", "output_router_logits")


class DriftWarning(UserWarning):
    """A class of its own, so that a recipe which has told of the change before its first phase can leave it out."""


def drift(saved: Description | None, module: nn.Module, source: str) -> str | None:
    """The notice, if ``module`` has other settings than the weights that ``saved`` describes."""
    if saved is None or (now := describe(module)) is None or saved.native != now.native:
        return None
    found = [f"{key} was {a!r:.200} and is now {b!r:.200}" for key, a, b in differences(*map(_settings, (saved, now)))]
    scales = {(each.scale, now.adapters[name].scale) for name, each in saved.adapters.items() if name in now.adapters}
    found += [f"LoRA's alpha / r was {a} and is now {b}" for a, b in sorted(scales) if a != b]
    if not found:
        return None
    return (
        f"the weights of {source} go on under other settings: {'; '.join(found)}. "
        "If that is not meant, repeat the earlier values here: settings are not carried with the weights."
    )


def warn_of_drift(saved: Description | None, module: nn.Module, source: str) -> None:
    if notice := drift(saved, module, source):
        rank_zero_warn(f"model: {notice}", category=DriftWarning)


def _settings(description: Description) -> dict[str, Any]:
    if description.family:
        found = settings(description.config)
    elif description.native:
        config = config_of(description.config)
        found = traits(config) | factors(config)
        if config.position_embedding_type == "rotary":
            # Each under the key that the user would write.
            found |= {key: getattr(config, key) for key in _OF_ROPE}
    else:
        found = {key: value for key, value in description.config.items() if not any(map(key.count, _OF_TRAINING))}
    return {key: value for key, value in found.items() if key not in (*_SIZES, *INCIDENTAL)}
