"""Reads a Hugging Face model, by its hub name or from a folder, without running or unpickling anything of it."""

import functools
import importlib.util
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

from lightning_wse.models._deferred import Deferred, Weights
from lightning_wse.models._origin import Origin
from lightning_wse.streaming._errors import MemoryXError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
GENERATION = "generation_config.json"
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# They point to code, or to where the config was read.
_NOT_CARRIED = ("auto_map", "custom_pipelines", "_name_or_path", "transformers_version", "transformers_weights")

Result = TypeVar("Result")


def library() -> Any:
    if importlib.util.find_spec("transformers") is None:
        raise ValueError("Hugging Face models need the `hf` extra. In the project's folder, run: pip install '.[hf]'")
    import transformers

    return transformers


def attempt(problem: str, call: Callable[[], Result], advice: str = "") -> Result:
    """The libraries raise many kinds of error. Ours is raised on its own, so that it counts as bad input."""
    try:
        return call()
    except MemoryXError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
    raise ValueError(f"{problem}: {reason}. {advice}".strip())


def locate(name: str) -> str:
    """A hub name as it is, and a folder by its absolute path."""
    library()
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return os.path.abspath(path)
    if os.path.exists(path):
        raise ValueError(f"{name} is a file. Name the folder of a Hugging Face model, or its name on the hub.")
    if not _HUB_NAME.fullmatch(name):
        raise ValueError(f"there is no folder {name!r}, nor is it a name on the hub, such as 'openai-community/gpt2'.")
    return name


def find(source: str, filename: str) -> Path | None:
    if os.path.isabs(source):
        return path if (path := Path(source, filename)).is_file() else None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    def download() -> Path | None:
        try:
            return Path(hf_hub_download(source, filename))
        except EntryNotFoundError:
            return None

    problem = f"{source!r} is not a folder, and its {filename} cannot be fetched from the hub"
    return attempt(problem, download, "Check the name, the connection and your access to the model.")


def read_json(source: str, filename: str) -> dict[str, Any] | None:
    path = find(source, filename)
    return None if path is None else attempt(f"{path} is not a JSON object", lambda: {**json.loads(path.read_bytes())})


def has_tokenizer(source: str) -> bool:
    return any(find(source, name) for name in ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt"))


def config_from(data: Mapping[str, Any]) -> Any:
    transformers, kind = library(), data.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers {transformers.__version__} has no model_type {kind!r}, and a model's own code is never run. "
            "Upgrade transformers, or use another model."
        )
    if data.get("quantization_config"):
        raise ValueError("the model has a quantization_config, and only plain weights are read. Use its original.")
    # A copy, since transformers completes nested mappings in place.
    text = json.dumps({key: value for key, value in data.items() if key not in _NOT_CARRIED})
    keys = json.loads(text, object_hook=_special_float)
    # As AutoConfig does when it reads a folder.
    if kind == "mistral" and "layer_types" in keys:
        kind = keys["model_type"] = "ministral"
    # A rate is often written 0.0, and here transformers insists on a whole number.
    if kind == "mpt" and isinstance(keys.get("attn_config"), dict) and not keys["attn_config"].get("attn_pdrop"):
        keys["attn_config"]["attn_pdrop"] = 0
    config = attempt(f"transformers refuses this {kind} config", lambda: transformers.CONFIG_MAPPING[kind](**keys))
    # Beside `rope_parameters` this key wins, but not until transformers builds the model.
    if keys.get("original_max_position_embeddings") and getattr(config, "rope_parameters", None):
        config.standardize_rope_params()
    return config


def _special_float(data: dict[str, Any]) -> Any:
    """transformers writes what JSON has no number for as `{"__float__": "Infinity"}`."""
    is_one = len(data) == 1 and data.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(data["__float__"]) if is_one else data


def config_data(config: Any) -> dict[str, Any]:
    data = json.loads(config.to_json_string())
    return {key: value for key, value in data.items() if key not in _NOT_CARRIED}


def read_origin(name: str) -> Origin:
    """It downloads no weights, but for ESM, whose config alone does not describe it."""
    source = locate(name)
    data = read_json(source, "config.json")
    if data is None and os.path.isabs(source):
        raise ValueError(f"{source} has no config.json, so it is not a Hugging Face model. Name a model's folder.")
    if data is None:
        raise ValueError(f"{name!r} is not a folder, and the hub gave no config.json. Check the name and connection.")
    if data.get("model_type") == "esm":
        # Published files hold rounded rotary frequencies, and transformers uses those.
        stored = [each for key, each in read_weights(source).items() if key.endswith(".inv_freq")]
        data["inv_freq"] = stored[0].load().tolist() if stored else None
    # The hub is not asked: offline, it would deny a tokenizer that was merely never downloaded.
    tokenizer = not os.path.isabs(source) or has_tokenizer(source)
    return Origin(source, config_data(config_from(data)), read_json(source, GENERATION), tokenizer)


def read_weights(source: str) -> Weights:
    weights: Weights = {}
    for path in _weight_files(source):
        weights |= attempt(f"{path} cannot be read", functools.partial(_contents, path), "Copy or download it again.")
    if not weights:
        raise ValueError(f"{source} has safetensors files without any weight. Copy or download it again.")
    return weights


def _weight_files(source: str) -> list[Path]:
    if whole := find(source, WEIGHTS):
        return [whole]
    index = read_json(source, INDEX)
    if index is None:
        raise ValueError(
            f"{source} has no {WEIGHTS} or {INDEX}. Pickled weights such as pytorch_model.bin are never read: "
            "if you trust them, load the model with transformers and call save_pretrained."
        )
    files = []
    for name in attempt(f"{source}/{INDEX} lists no files", lambda: sorted({*map(str, index["weight_map"].values())})):
        if os.path.basename(name) != name or (path := find(source, name)) is None:
            raise ValueError(f"{source}/{INDEX} lists {name!r}, which is not beside it. Copy or download it again.")
        files.append(path)
    return files


def _contents(path: Path) -> Weights:
    from safetensors import safe_open

    def load(name: str) -> torch.Tensor:
        # A mapping for each tensor, so that its pages leave memory with it.
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    weights = {}
    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            part = file.get_slice(name)
            if part.get_dtype() not in DTYPES:
                raise ValueError(f"{name} has the type {part.get_dtype()}, and only plain weights are read")
            like = torch.empty(part.get_shape(), dtype=DTYPES[part.get_dtype()], device="meta")
            weights[name] = Deferred(like, functools.partial(load, name))
    return weights


def skeleton(config: Any) -> Any:
    """The causal language model, on the meta device."""
    with torch.device("meta"):
        make = functools.partial(library().AutoModelForCausalLM.from_config, config, trust_remote_code=False)
        return attempt(f"transformers cannot build this {config.model_type} model", make)
