"""Whether two checkpoints, in any formats, hold the same model."""

import contextlib
from typing import Any, NamedTuple

import torch

from lightning_wse.formats._hf_export import as_transformers
from lightning_wse.formats._mdl_layout import pieces
from lightning_wse.formats._model import Model, as_native, from_hugging_face
from lightning_wse.models._deferred import Deferred, Weights, held_weights
from lightning_wse.models._family_keys import settings
from lightning_wse.models._keys import config_of
from lightning_wse.models._traits import INCIDENTAL, differences, factors, traits
from lightning_wse.plugin._saved_model import SavedModel, format_of, opened


class Comparison(NamedTuple):
    compared: int
    differences: list[str]


def compare(first: str, second: str, atol: float) -> Comparison:
    with contextlib.ExitStack() as stack:
        sides = [
            from_hugging_face(name) if format_of(name) == "hf" else stack.enter_context(opened(name))
            for name in (first, second)
        ]
        if all(side.description is not None for side in sides):
            one, other = _in_one_form([side if isinstance(side, Model) else side.model() for side in sides])
            found = [f"config: {key}: {a!r} against {b!r}" for key, a, b in _config_differences(one, other)]
            weights = [one.weights, other.weights]
        else:
            found, weights = [], [_as_stored(side) for side in sides]
        for name, own, others in ((first, *weights), (second, *reversed(weights))):
            found += [f"{key}: only in {name}" for key in own if key not in others]
        shared = [key for key in weights[0] if key in weights[1]]
        for key in shared:
            if problem := _difference(weights[0][key], weights[1][key], atol):
                found.append(f"{key}: {problem}")
    return Comparison(len(shared), found)


def _as_stored(side: Model | SavedModel) -> Weights:
    if isinstance(side, Model):
        with contextlib.suppress(ValueError):
            side = as_native(side)
        return {
            name.removeprefix("model." * bool(side.description.family)): each for name, each in side.weights.items()
        }
    if side.left_out:
        raise ValueError(
            f"{side.path} was saved with exclude_frozen_parameters=True, so not all of it can be compared."
        )
    return {name.removeprefix("model."): each for name, each in held_weights(side.state).items()}


def _in_one_form(models: list[Model]) -> list[Model]:
    """Against transformers' form, ours is first exported, so that a model equals its export despite folded factors."""
    if all(each.description.native for each in models):
        return models
    if any(each.description.family for each in models):
        # So that both have been through an export, which gives DPR two encoders whatever it had.
        with contextlib.suppress(ValueError):
            models = [as_native(each) for each in models]
    # A model that has no such form is compared as it is, and the report shows why.
    with contextlib.suppress(ValueError):
        models = [as_transformers(each, None).model for each in models]
    with contextlib.suppress(ValueError):
        models = [as_native(each) for each in models]
    return models


def _config_differences(*models: Model) -> list[tuple[str, Any, Any]]:
    one, other = (each.description for each in models)
    if one.native != other.native:
        return [("implementation", *("native" if each.native else each.config["model_type"] for each in (one, other)))]  # type: ignore[list-item]
    if not one.native:
        keys = [key for key in one.config | other.config if key not in INCIDENTAL]
        return differences(*({key: each.config.get(key) for key in keys} for each in (one, other)))
    if one.family != other.family:
        return [("name", *(each.family or "a decoder" for each in (one, other)))]  # type: ignore[list-item]
    if one.family:
        return differences(settings(one.config), settings(other.config))
    configs = [config_of(each.config) for each in (one, other)]
    return differences(
        *(traits(each) | factors(each) | {"max_position_embeddings": each.max_position_embeddings} for each in configs)
    )


def _difference(first: Deferred, second: Deferred, atol: float) -> str | None:
    if first.shape != second.shape:
        return f"shape {list(first.shape)} against {list(second.shape)}"
    one, other, gaps = first.load(), second.load(), []
    for index in pieces(tuple(first.shape), 16):
        a, b = (each[index].to(torch.promote_types(each.dtype, torch.float64)) for each in (one, other))
        # Equal infinities and NaNs are no difference, and a NaN on one side is the largest.
        same = (a == b) | (a.isnan() & b.isnan())
        gaps.append(float((a - b).abs().masked_fill(same, 0).nan_to_num(torch.inf, torch.inf).max()))
    return f"differs by up to {max(gaps):.3g}" if max(gaps, default=0) > atol else None
