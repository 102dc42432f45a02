"""A decoder as a section of another model's keys."""

import typing
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning_wse._checks import check_choice
from lightning_wse._schema import _checked, unknown
from lightning_wse.models._config import DecoderConfig
from lightning_wse.models._keys import Keys, given_config
from lightning_wse.models._loading import load_pretrained
from lightning_wse.models._registry import ALIASES, DECODERS, IGNORED
from lightning_wse.models._zoo_models import DecoderModel, GptjModel

_KINDS = DECODERS | {"LlamaModel": DECODERS["llama"], "MistralModel": DECODERS["mistral"]}
_PRETRAINED = (None, "lightning_wse.models.PretrainedModel")
# The model around the decoder has its own loss and metrics.
OF_THE_LOSS = ("loss_scaling", "loss_weight", "compute_eval_metrics", "token_bytes")


@contextmanager
def within(path: str) -> Iterator[None]:
    """Names the section in a complaint about one of its keys."""
    try:
        yield
    except ValueError as error:
        error.args = (f"{path}: {error}",)
        raise


def section_of(given: Any, path: str) -> Keys:
    if not isinstance(given, Mapping):
        raise ValueError(f"{path}: expected a mapping, got {given!r:.80}")
    return dict(given)


def typed(kind: type, keys: Mapping[str, Any], path: str) -> Keys:
    """Checks the names, and the types of single values, as a recipe does for keys that are not nested."""
    hints = typing.get_type_hints(kind)
    for key in keys.keys() - hints.keys():
        raise unknown(f"{path}.{key}", key, hints)
    return {
        key: _checked(value, hints[key], f"{path}.{key}") if isinstance(value, str | int | float) else value
        for key, value in keys.items()
        if value is not None or type(None) in typing.get_args(hints[key])
    }


def without_idle(given: Any, path: str, others: Collection[str] = ()) -> tuple[Any, list[str]]:
    """For `_from_file`: a section without the keys that have no effect, and their names."""
    if not isinstance(given, Mapping):
        return given, []
    idle = [key for key in given if key in IGNORED or key in others]
    kept = {key: value for key, value in given.items() if key not in idle}
    return kept, [f"{path}.{key}" for key in idle if given[key] not in (None, False)]


def decoder_model(given: Any, path: str, **loss: Any) -> DecoderModel:
    """From a `name` and that decoder's keys, or from the arguments of `PretrainedModel`."""
    keys = section_of(given, path)
    name = keys.pop("name", None)
    if "pretrained" in keys:
        if name not in _PRETRAINED:
            raise ValueError(f"{path}: `pretrained` decides which decoder this is. Leave `name` out.")
        for key in keys:
            check_choice(f"Beside `pretrained`, a key of {path}", key, ("pretrained", "implementation", "overrides"))
        overrides = section_of(keys.get("overrides") or {}, f"{path}.overrides") | loss
        with within(path):
            return DecoderModel(load_pretrained(keys["pretrained"], keys.get("implementation", "native"), overrides))
    check_choice(f"{path}.name", name or "gpt2", _KINDS)
    kind = _KINDS[name or "gpt2"]
    for old in ALIASES.keys() & keys.keys():
        if keys.setdefault(ALIASES[old], keys[old]) != keys.pop(old):
            raise ValueError(f"{path}: {old} is another name for {ALIASES[old]}. Give one of the two.")
    if idle := [f"{path}.{key}" for key in OF_THE_LOSS if keys.pop(key, None)]:
        warnings.warn(f"Setting {' and '.join(idle)} has no effect in this model.", stacklevel=3)
    keys = typed(DecoderConfig, keys, path)
    with within(path):
        given_config(keys | {"parallel_blocks": kind is GptjModel})
        model: DecoderModel = kind(**keys | loss)
    return model
