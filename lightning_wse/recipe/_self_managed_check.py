"""Finds, before the first phase of a Model Zoo recipe, what would stop a later one."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch

from lightning_wse.data import HDF5DataModule, ProcessorDataModule
from lightning_wse.data._loader import BatchLoader
from lightning_wse.formats import _mdl_reader
from lightning_wse.models._decoder import Decoder
from lightning_wse.models._description import describe
from lightning_wse.models._embedding import check_length
from lightning_wse.plugin._checkpoint_reader import CheckpointError
from lightning_wse.recipe._errors import UsageError, under_key
from lightning_wse.recipe._outline import Outline
from lightning_wse.recipe._succession import compare_settings
from lightning_wse.streaming._machine import default_folder
from lightning_wse.trainer import ModelZooModule, _entries


def module_of(outline: Outline) -> ModelZooModule:
    return cast(ModelZooModule, outline.model)


def follows(outlines: Sequence[Outline], index: int) -> bool:
    """Whether that phase goes on from the one before."""
    module = module_of(outlines[index])
    same_folder = index > 0 and module.model_dir == module_of(outlines[index - 1]).model_dir
    return same_folder and module._autoloads and "ckpt_path" not in outlines[index].phase.own


def check_succession(outlines: Sequence[Outline]) -> None:
    """Needs no file."""
    step = 0  # The least that the global step can be.
    for index, outline in enumerate(outlines):
        module, continues = module_of(outline), follows(outlines, index)
        with outline.phase.placing_errors():
            if "carry" in outline.phase.own:
                raise UsageError("carry: a Model Zoo model chooses what it carries with LoadCheckpointStates.")
            if continues and module._loads("model"):
                before = outlines[index - 1]
                compare_settings(outline.phase, describe(module_of(before).model), module.model, before.phase.label)
            if outline.phase.command != "fit":
                continue
            if continues:
                _check_handover(outlines[index - 1], module)
            with under_key("model"):
                step = module._least_final_step(step if continues and module._loads("global_step") else 0)


def _check_handover(before: Outline, module: ModelZooModule) -> None:
    with under_key("model.callbacks"):
        module._check_entries(module_of(before))
    try:
        if module._loads("model"):
            _check_weights(module, module_of(before).model.state_dict(), before.phase.label)
    except CheckpointError as error:
        found = [line.strip() for line in str(error).splitlines()[2:3]] or [str(error).partition(": ")[2]]
        raise UsageError(
            f"model.model: it cannot go on from the weights of {before.phase.label}. {found[0]}\nTo start afresh, "
            "set `ckpt_path: null`. If it only has more or fewer weights, set disable_strict_checkpoint_loading."
        ) from error


def check_folders(outlines: Sequence[Outline]) -> None:
    for outline in outlines:
        with outline.phase.placing_errors():
            for path in filter(Path.is_file, (outline.folder, *outline.folder.parents)):
                raise UsageError(f"model.model_dir: {path} is a file. Name a folder.")


def check_files(outlines: Sequence[Outline], ckpt_paths: Sequence[str | None]) -> None:
    """Of the phases that are going to run, each with the checkpoint that it names."""
    for index, (outline, path) in enumerate(zip(outlines, ckpt_paths, strict=True)):
        with outline.phase.placing_errors():
            _check_data(outline)
            if path is not None:
                with under_key("model.ckpt_path"):
                    _check_checkpoint(module_of(outline), path, outlines[:index])


def _check_data(outline: Outline) -> None:
    data, decoder = outline.data, getattr(module_of(outline).model, "model", None)
    if type(data) is not HDF5DataModule and type(data) is not ProcessorDataModule:
        return outline.check_data()
    for split in data._splits(outline.phase.command) if any(data._processors.values()) else ():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The real loaders repeat them.
                loaders = data._open(split)
        except (OSError, ValueError) as error:
            raise UsageError(f"data.{error}") from error  # It starts with the loader's key.
        with under_key(f"data.{split}"):
            for loader in loaders if isinstance(loaders, list) else [loaders]:
                if not isinstance(loader, BatchLoader):
                    continue
                if isinstance(sample := loader._dataset[[0]], Exception):
                    raise sample
                limited = isinstance(decoder, Decoder) and "input_ids" in sample and "position_ids" not in sample
                if limited and decoder.config.position_embedding_type in ("learned", "fixed", "rotary"):  # type: ignore[union-attr]
                    check_length(sample["input_ids"].shape[-1], decoder.config.max_position_embeddings)  # type: ignore[union-attr]


def _check_checkpoint(module: ModelZooModule, path: str, earlier: Sequence[Outline]) -> None:
    if os.path.isfile(path):
        # The first phase is about to load it anyway.
        if earlier and module._loads("model"):
            with _mdl_reader.open_mdl(path) as file:
                saved, _ = _mdl_reader.read(file, path, default_folder(), entries=["model"], outline=True)
            _check_weights(module, saved.get("model", {}), path)
    elif not any(module_of(each)._may_write(Path(os.path.abspath(path))) for each in earlier):
        raise ValueError(f"there is no checkpoint at {path}{', and no earlier phase saves it' * bool(earlier)}.")


def _check_weights(module: ModelZooModule, saved: Mapping[str, Any], source: str) -> None:
    # The check takes a tensor on the meta device for a damaged one.
    shaped = {
        name: torch.empty((), dtype=each.dtype).expand(each.shape) if isinstance(each, torch.Tensor) else each
        for name, each in saved.items()
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _entries.fitting_weights(module.model, shaped, source, strict=module._is_strict)


def without_effect(outlines: Sequence[Outline]) -> list[str]:
    """The settings of all phases that have none."""
    found = []
    for outline in outlines:
        builder = outline.phase.builder
        has_float16 = builder.streams or builder.config.trainer.accelerator in ("cuda", "gpu")
        found += module_of(outline)._notices(has_float16=has_float16)
    return found
