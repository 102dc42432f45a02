"""Takes a model's description from a recipe or a checkpoint's params. No class that they name is loaded."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from lightning_wse.models import _family_keys, _registry
from lightning_wse.models._config import MptConfig
from lightning_wse.models._description import Description, describe
from lightning_wse.models._keys import config_of, keys_of, skeleton
from lightning_wse.models._lora import make_model_lora
from lightning_wse.models._zoo_models import DecoderModel, GptjModel, MptModel

# Of Model Zoo's older files and of LanguageModel, and no part of the decoder.
_OTHER_KEYS = {"compression", "selective_grad", "use_bfloat16", "optimizer", "lr_scheduler", "_instantiator"}
_CLASSES = {"Gpt2Model": "gpt2", "LanguageModel": "gpt2", "GptjModel": "gptj", "MptModel": "mpt"}


def from_params(params: Mapping[str, Any], model_name: str = "") -> Description:
    """``model_name`` is that in `__metadata__`, for params that name no model."""
    trainers = params.get("trainer")
    phases = trainers if isinstance(trainers, list) and trainers else [params]
    found = [_description(each, model_name) for each in phases]
    later = [key for each in params.get("phases") or () if isinstance(each, Mapping) for key in each]
    if any(each != found[0] for each in found) or any(str(key).partition(".")[0] == "model" for key in later):
        raise ValueError("its phases have different models. Give a file with only the phase that saved the checkpoint.")
    return found[0]


def _description(params: Any, model_name: str) -> Description:
    section = _at(params, "trainer", "init", "model") or _at(params, "model")
    section = _at(section, "init_args", "model") or section
    if not isinstance(section, Mapping):
        raise ValueError("it has no model. Give a recipe, or a Model Zoo file with `trainer.init.model` or `model`.")
    keys = (
        {**(section.get("init_args") or {}), "name": section["class_path"]} if "class_path" in section else {**section}
    )
    names = [keys.pop(key, None) for key in ("name", "model_name", "_class_path")]
    parallel = any(word in model_name.lower() for word in ("gptj", "neox", "falcon"))
    name = str(next(filter(None, names), "gptj" if parallel else "gpt2"))
    kind = _registry.DECODERS.get(_CLASSES.get(name.rpartition(".")[2], name))
    if name.rpartition(".")[2] in ("PretrainedLanguageModel", "PretrainedModel"):
        raise ValueError("it starts from a pretrained model, whose checkpoints hold their config. Leave --config out.")
    lora = keys.pop("lora_params", None) or next(_lora_params(params), None)
    if kind is None:
        return _of_family(name, {key: value for key, value in keys.items() if key not in _OTHER_KEYS}, lora)
    keys = {_registry.ALIASES.get(k, k): v for k, v in keys.items() if k not in _OTHER_KEYS | _registry.IGNORED}
    if kind is GptjModel:
        keys["parallel_blocks"] = True
    elif kind is MptModel:
        keys = keys_of(MptConfig()) | {"filter_size": 4 * keys.get("hidden_size", MptConfig.hidden_size)} | keys
    decoder = skeleton(config_of(keys))
    if lora:
        # Inside its module, whose class `target_modules` may name.
        holder = kind.__new__(kind)  # type: ignore[call-overload]
        DecoderModel.__init__(holder, decoder)
        make_model_lora(holder, lora)
    description = describe(decoder)
    assert description is not None
    return description


def _of_family(name: str, keys: dict[str, Any], lora: Any) -> Description:
    public = {f"lightning_wse.models.{path.partition(':')[2]}": each for each, path in _registry.OTHERS.items()}
    if (family := public.get(name, name)) not in _registry.OTHERS:
        raise ValueError(f"its model is {name!r}, and only the keys of a built-in model can be read from it.")
    kind = _family_keys.class_of(family)
    idle = _registry.IGNORED - inspect.signature(kind).parameters.keys()
    model = _family_keys.skeleton(family, kind._from_file({k: v for k, v in keys.items() if k not in idle})[0])
    if lora:
        make_model_lora(model, lora)
    description = describe(model)
    assert description is not None
    return description


def names_a_family(params: Any) -> bool:
    """Whether Model Zoo's params of one trainer name a model of ours that is no decoder."""
    section = _at(params, "trainer", "init", "model") or _at(params, "model")
    return str(_at(section, "name") or _at(section, "model_name")) in _registry.OTHERS


def _at(data: Any, *keys: str) -> Any:
    for key in keys:
        data = data.get(key) if isinstance(data, Mapping) else None
    return data


def _lora_params(params: Any) -> Iterator[Any]:
    for path in (("trainer", "init"), ("trainer",), ("model", "init_args")):
        callbacks = _at(params, *path, "callbacks")
        for each in callbacks if isinstance(callbacks, list) else [callbacks]:
            if found := _at(each, "Lora", "lora_params") or _at(each, "init_args", "lora_params"):
                yield found
