"""Converts between Hugging Face, .mdl and .ckpt, holding one tensor at a time."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch

from lightning_wse.formats._hf_export import as_transformers
from lightning_wse.formats._hf_folder import check_folder, check_room, size_of, write_folder
from lightning_wse.formats._hf_older_keys import older_keys
from lightning_wse.formats._hf_tokenizer import Companions
from lightning_wse.formats._mdl_lightning import LEFT_OUT
from lightning_wse.formats._model import Model, absent, check_against_config, from_hugging_face
from lightning_wse.models._deferred import Deferred, Weights, held_weights
from lightning_wse.models._description import KEY, Description
from lightning_wse.plugin import _checkpoint_mdl
from lightning_wse.plugin._checkpoint_io import write_as_named
from lightning_wse.plugin._checkpoint_reader import LIGHTNING_VERSION
from lightning_wse.plugin._checkpoint_writer import write_checkpoint
from lightning_wse.plugin._saved_model import SavedModel, format_of, opened
from lightning_wse.plugin._sparsifying import sparsified
from lightning_wse.plugin._sweeper import sweeping_behind
from lightning_wse.sparsity import SparsityAlgorithm, _stored
from lightning_wse.streaming._heap import Heap
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import Layout

_MODEL_ZOO_NAMES = {"gpt_bigcode": "starcoder", "gpt_neox": "gpt-neox", "mpt": "gpt2"}


def convert(
    source: str,
    target: str,
    *,
    config: Description | None,
    tokenizer: str | None,
    dtype: torch.dtype | None,
    force: bool,
    sparsity: list[SparsityAlgorithm] | None = None,
    architecture: str | None = None,
) -> list[str]:
    """Returns what the user should know of the result."""
    path, formats = Path(target).expanduser(), (format_of(source), format_of(target))
    if formats[0] == formats[1] != "hf" and not sparsity:
        raise ValueError(f"SOURCE and TARGET are both .{formats[0]} files. Copy the file, or name another format.")
    _check_options(formats, has_config=config is not None, has_tokenizer=tokenizer is not None, has_dtype=bool(dtype))
    if architecture is not None and (formats[0] != "hf" or formats[1] == "hf"):
        raise ValueError("--architecture is for a conversion from Hugging Face to a .mdl or .ckpt file.")
    check = functools.partial(_check_target, source, target, path, force)
    check()
    with contextlib.ExitStack() as stack:
        if formats == ("hf", "hf"):
            model = from_hugging_face(source)
            check_against_config(model)
        elif formats[0] == "hf":
            model = from_hugging_face(source, native=True, dtype=dtype, family=architecture)
        elif formats[1] == "hf" or sparsity:
            model = stack.enter_context(opened(source, config)).model()
        else:
            return _repack(stack.enter_context(opened(source, config)), path)
        model, masks = sparsified(model, sparsity) if sparsity else (model, {})
        if formats[1] == "hf":
            return export(model, path, tokenizer, dtype, check)
        _write_model(model, path, masks)
    notices = [f"{path} has only the weights and their masks."] * (formats[0] != "hf")
    if model.description.family and (lacking := absent(model)):
        notices.append(
            f"{path} lacks {', '.join(lacking)}, as its source does. They start fresh in a run that loads it with "
            "disable_strict_checkpoint_loading."
        )
    return notices


def export(
    model: Model,
    path: Path,
    tokenizer: str | None,
    dtype: torch.dtype | None,
    check: Callable[[], None],
    adjust: Callable[[Companions], None] = lambda _: None,
) -> list[str]:
    theirs, notices = as_transformers(model, dtype)
    companions = Companions(theirs.description.config, theirs.description.origin, tokenizer)
    adjust(companions)
    check_room(path, size_of(theirs.weights))
    write_folder(path, theirs.weights, companions, check)
    if older_keys(companions.config) is None:
        notices.append(f"Load {path} with transformers 5 or later. Version 4 would misread its rope_parameters.")
    if companions.tokenizer is None and companions.reads_text:
        notices.append(f"{path} has no tokenizer, since the model came with none. The option `tokenizer` adds one.")
    return notices


def _check_options(formats: tuple[str, str], *, has_config: bool, has_tokenizer: bool, has_dtype: bool) -> None:
    source, target = formats
    if has_config and source == "hf":
        raise ValueError("--config is for a .mdl or .ckpt source. A Hugging Face model has its own config.json.")
    if has_tokenizer and target != "hf":
        raise ValueError("--tokenizer is for a Hugging Face target. Give it when you convert to one.")
    if has_dtype and "hf" not in formats:
        raise ValueError("--dtype is for a conversion to or from Hugging Face. Others keep every value as it is.")


def _check_target(source: str, target: str, path: Path, force: bool) -> None:
    if "://" in target:
        raise ValueError(f"TARGET must be a local path, and is {target}. Convert first, and then upload the result.")
    if os.path.exists(source) and path.exists() and path.samefile(source):
        raise ValueError(f"{target} is the source itself. Choose another name.")
    check_room(path, 0)
    if format_of(target) == "hf":
        check_folder(path, replace=force, how_to_replace="--force")
    elif path.is_dir():
        raise ValueError(f"{target} is a folder. Choose another name for the file.")
    elif path.exists() and not force:
        raise ValueError(f"{target} exists. Choose another name, or replace it with --force.")
    elif path.is_file() and not _looks_like_a_checkpoint(path):
        raise ValueError(f"{target} is not a checkpoint, so it is not replaced. Choose another name, or remove it.")


def _looks_like_a_checkpoint(path: Path) -> bool:
    """By its first bytes, so that one that was cut short counts: HDF5, or torch's zip file or older pickle."""
    with path.open("rb") as file:
        head = file.read(4)
    return not head or head.startswith((b"\x89HDF", b"PK", b"\x80"))


def _repack(saved: SavedModel, path: Path) -> list[str]:
    """Lightning's checkpoint stays whole, and resumes in either format. Of a Model Zoo one it can use the weights."""
    checkpoint = dict(saved.checkpoint)
    left_out = checkpoint.pop(LEFT_OUT, None)
    notices = [f"{path} has only the weights, not the {', '.join(map(str, left_out))}."] if left_out else []
    if not saved.is_lightnings and saved.description is not None:
        _write_model(saved.model(), path, held_weights(_stored.masks_among(saved.state, ())))
        return notices
    if saved.given is not None:
        saved.model()  # Whether the config fits.
        checkpoint[KEY] = saved.description and saved.description.entry()
    write_as_named(checkpoint, path)
    return notices


def _write_model(model: Model, path: Path, masks: Weights) -> None:
    description = model.description
    weights = {description.prefix + name: each for name, each in model.weights.items()}
    heap = Heap()

    def load(weight: Deferred) -> torch.Tensor:
        heap.check()
        return weight.load()

    if format_of(str(path)) == "mdl":
        weights |= {name + _stored.SUFFIX: mask for name, mask in masks.items()}
        check_room(path, size_of(weights))
        weights = {name: Deferred(each.like, functools.partial(load, each)) for name, each in weights.items()}
        state = {"model": weights, "__metadata__": [_metadata(description)], KEY: description.entry()}
        return _checkpoint_mdl.write(state, path, None)
    # torch.save wants all of its tensors at once, so they wait in a mapped scratch file beside the result.
    check_room(path, 2 * size_of(weights))
    store = Store(path.resolve().parent, huge_pages=False)
    store.move_to_disk()

    def spooled(weight: Deferred) -> torch.Tensor:
        return store.empty(Layout.like(weight.like.contiguous())).copy_(load(weight))

    with sweeping_behind({}, store):
        tensors = {each: spooled(each) for each in dict.fromkeys(weights.values())}
        checkpoint: dict[str, Any] = {
            "state_dict": {name: tensors[each] for name, each in weights.items()},
            LIGHTNING_VERSION: pl.__version__,
            # With these, `fit` takes the file as a start at step 0.
            "optimizer_states": [],
            "lr_schedulers": [],
            **({"hyper_parameters": description.config} if description.native and not description.family else {}),
            KEY: description.entry(),
            **({_stored.MASKS: {name: spooled(mask) for name, mask in masks.items()}} if masks else {}),
        }
        write_checkpoint(checkpoint, path)


def _metadata(description: Description) -> dict[str, Any]:
    """As Model Zoo keeps a config, with a name that selects the right kind of block."""
    keys = dict(description.config)
    family = description.origin.config["model_type"] if description.origin else "gpt2"
    name = _MODEL_ZOO_NAMES.get(family, family)
    if keys.pop("parallel_blocks", False) != (name in ("gptj", "gpt-neox", "falcon")):
        name = "gpt2"
    name = description.family or name
    return {"version": "2.4.0", "model_name": name, "params": {"trainer": {"init": {"model": {"name": name, **keys}}}}}
