"""Writes a Hugging Face folder, a tensor at a time. It appears whole or not at all."""

import collections
import json
import os
import re
import shutil
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from lightning_wse._atomic import atomic_folder
from lightning_wse.formats._hf_older_keys import older_keys
from lightning_wse.formats._hf_tokenizer import PROCESSOR_FILES, Companions
from lightning_wse.formats._mdl_layout import pieces
from lightning_wse.models._deferred import Deferred, Weights, is_finite
from lightning_wse.models._hf import _hub
from lightning_wse.models._hf._layout import is_buffer
from lightning_wse.streaming._heap import Heap
from lightning_wse.streaming._sizes import format_size

SHARD_BYTES = 5 * 10**9
_CODES = {dtype: code for code, dtype in _hub.DTYPES.items()}
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
# Whole names, since a suffix such as .json would take in the user's own files.
_OTHER_FILES = {
    *("config.json", _hub.GENERATION, _hub.INDEX, "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *PROCESSOR_FILES,
}
_OF_OTHER_FORMATS = {".bin", ".ckpt", ".gguf", ".h5", ".mdl", ".onnx", ".pt", ".pth", ".safetensors"}


def check_folder(path: Path, *, replace: bool, how_to_replace: str) -> None:
    if path.suffix.lower() in _OF_OTHER_FORMATS or path.is_file():
        raise ValueError(f"{path} names a file, and a Hugging Face model is a folder. Choose another name.")
    if os.path.ismount(path) or path.resolve() == Path.cwd():
        raise ValueError(f"{path} is the working folder or a mount point, and cannot be replaced. Name a folder in it.")
    entries = sorted(path.iterdir()) if path.is_dir() else []
    if entries and not replace:
        raise ValueError(f"{path} exists. Choose another name, or replace it with {how_to_replace}.")
    others = [each for each in entries if not _is_of_a_model(each)]
    if others := others or ([] if _holds_a_model(path, entries) else entries):
        raise ValueError(
            f"{path} holds {others[0].name}, which is no part of an exported model, so it is not replaced. "
            "Choose another name, or empty it."
        )


def _is_of_a_model(entry: Path) -> bool:
    if entry.is_dir():
        templates = (each.is_file() and each.suffix == ".jinja" for each in entry.iterdir())
        return entry.name == "additional_chat_templates" and all(templates)
    return entry.name in _OTHER_FILES or bool(_WEIGHT_FILE.fullmatch(entry.name))


def _holds_a_model(path: Path, entries: list[Path]) -> bool:
    try:
        config = _hub.read_json(str(path.resolve()), "config.json") or {}
    except ValueError:
        return False
    return "model_type" in config and any(_WEIGHT_FILE.fullmatch(each.name) for each in entries)


def check_room(path: Path, nbytes: int) -> None:
    folder = next(each for each in path.resolve().parents if each.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(
            f"{path} cannot be written, since {folder} is not a folder that you may write. Choose another."
        )
    if nbytes > (free := shutil.disk_usage(folder).free):
        raise ValueError(
            f"writing {path} takes {format_size(nbytes)}, and its disk has {format_size(free)} free. "
            "Free some space, or choose another disk."
        )


def size_of(weights: Weights) -> int:
    return sum(each.like.nbytes for each in weights.values())


def write_folder(path: Path, weights: Weights, companions: Companions, check: Callable[[], None]) -> None:
    """``check`` has the last word before the folder takes its place, where something may have appeared meanwhile."""
    by_type: collections.Counter[torch.dtype] = collections.Counter()
    for each in weights.values():
        by_type[each.dtype] += each.like.numel() * each.dtype.is_floating_point
    config = companions.config | (older_keys(companions.config) or {})
    config |= {
        "dtype": str(by_type.most_common(1)[0][0]).removeprefix("torch."),
        "transformers_version": _hub.library().__version__,
    }
    try:
        with atomic_folder(path.resolve()) as folder:
            _write_shards(folder, weights)
            companions.save(folder)
            # Last, so that not even the hidden folder can pass for a model.
            (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
            check()
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror or error}. Anything that was there is intact.") from error


def _write_shards(folder: Path, weights: Weights) -> None:
    shards: list[Weights] = [{}]
    filled = 0
    for name, each in weights.items():
        if shards[-1] and filled + each.like.nbytes > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1][name] = each
        filled += each.like.nbytes
    if len(shards) == 1:
        return _write_safetensors(folder / _hub.WEIGHTS, weights)
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        filename = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_safetensors(folder / filename, shard)
        places |= dict.fromkeys(shard, filename)
    index = {"metadata": {"total_size": size_of(weights)}, "weight_map": places}
    (folder / _hub.INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _write_safetensors(path: Path, weights: Weights) -> None:
    """The library's writer wants every tensor of a file in memory at once."""
    # The widest types first, so that each tensor is aligned with no gaps.
    ordered = sorted(weights.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end, heap = 0, Heap()
    for name, each in ordered:
        span = [end, end := end + each.like.nbytes]
        header[name] = {"dtype": _CODES[each.dtype], "shape": list(each.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, each in ordered:
            file.writelines(_bytes_of(name, each))
            heap.check()


def _bytes_of(name: str, weight: Deferred) -> Iterator[memoryview]:
    values = weight.load()
    for index in pieces(tuple(values.shape), values.itemsize):
        # A copy: a storage that NumPy has seen can no longer hand its memory over to MemoryX.
        piece = values[index].clone(memory_format=torch.contiguous_format)
        if not is_finite(piece) and not is_buffer(name):
            raise ValueError(
                f"{name} holds NaN or infinite values, so nothing is exported. If training diverged, take an earlier "
                "checkpoint, or train again at a lower rate."
            )
        yield piece.view(-1).view(torch.uint8).numpy().data
