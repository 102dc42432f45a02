"""The families that the native decoder can stand for."""

from collections.abc import Mapping
from typing import Any

from lightning_wse.models import _exchange
from lightning_wse.models._hf._family import Family
from lightning_wse.models._hf._gpt_families import Bloom, Falcon, Gpt2, GptBigCode, GptJ, GptNeoX, Mpt
from lightning_wse.models._hf._hub import config_from
from lightning_wse.models._hf._llama_families import Gemma2, Llama, Mistral, Mixtral
from lightning_wse.models._keys import Keys, config_of, keys_of

# Of several that can express a model, an export takes the first.
FAMILIES: dict[str, Family] = {
    kind.model_type: kind()
    for kind in (Gpt2, Llama, Mistral, Mixtral, Gemma2, Bloom, Mpt, GptBigCode, GptJ, GptNeoX, Falcon)
}
_ADVICE = "A recipe can train such a model with `implementation: transformers`."


def native_keys(config: Mapping[str, Any]) -> Keys:
    kind = config["model_type"]
    if any(kind in each.model_types for each in _exchange.FAMILIES):
        raise ValueError(f"a {kind} model is no decoder. Start from it with lightning_wse.models.PretrainedModel.")
    if kind not in FAMILIES:
        raise ValueError(f"the native decoder has no model_type {kind!r}, only {', '.join(FAMILIES)}. {_ADVICE}")
    theirs = config_from(config)
    try:
        keys = FAMILIES[kind].read(theirs)
    except ValueError as error:
        raise ValueError(f"{error} {_ADVICE}") from None
    except (TypeError, KeyError) as error:
        raise ValueError(
            f"a value in this {kind} config is null, absent or of the wrong type ({error!r}). Correct its config.json."
        ) from None
    return keys_of(config_of(keys))
