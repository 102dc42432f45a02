"""A batch like those of a phase, and the number of its steps, found with as little of the data as will do."""

import contextlib
import dataclasses
import math
import warnings
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_wse.callbacks._workloads import Uncountable
from lightning_wse.data import DataProcessor, GptHDF5MapDataProcessor, ProcessorDataModule, ScheduledDataModule
from lightning_wse.data._data_module import SPLIT_OF_STAGE
from lightning_wse.data._plain import PlainProcessor
from lightning_wse.loggers._rates import samples_in
from lightning_wse.models._shape import longest_sequence
from lightning_wse.recipe._outline import Outline
from lightning_wse.streaming._tensors import map_tensors


class Sample(NamedTuple):
    # That of one rank.
    batch: Any
    # Over all ranks.
    batch_size: int
    batches_in_epoch: int | None


def sample_of(outline: Outline, ranks: int) -> Sample:
    split = SPLIT_OF_STAGE[outline.command]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The real loaders repeat them.
        if isinstance(outline.data, ScheduledDataModule):
            return _of_schedule(outline, outline.data, ranks)
        if isinstance(outline.data, ProcessorDataModule):
            if not (given := outline.data._processors[split]):
                raise Uncountable(f"it has no {split} data")
            processor = given[0] if isinstance(given, list) else given
            if isinstance(processor, GptHDF5MapDataProcessor):
                return _of_tokens(outline, processor, ranks)
            if isinstance(processor, PlainProcessor):
                return _of_plain(processor, ranks)
            return _of_processor(outline, processor, ranks)
        try:
            batch, length = _own_batch(outline, f"{split}_dataloader")
        except Exception as error:
            raise Uncountable(f"its data gives no batch yet ({error!r:.200})") from error
    return Sample(batch, samples_in(batch) * ranks, length and math.ceil(length / ranks))


def _of_schedule(outline: Outline, data: ScheduledDataModule, ranks: int) -> Sample:
    """The largest batch, made of copies of one sample."""
    size, first = max(data._schedule.sizes), sample_of(dataclasses.replace(outline, data=data.data), 1)
    if samples_in(first.batch) == 0:
        raise Uncountable("its batches hold no tensor")
    return Sample(_repeated(first.batch, math.ceil(size / ranks)), size, None)


def _repeated(batch: Any, count: int) -> Any:
    """So many copies of its first sample, on the meta device."""
    return map_tensors(
        lambda each: each.new_empty(count, *each.shape[1:], device="meta") if each.dim() else each, batch
    )


def _of_processor(outline: Outline, processor: DataProcessor, ranks: int) -> Sample:
    first, batches = None, None
    with contextlib.suppress(OSError, ValueError):
        if processor._opens_quickly:
            loader = processor.create_dataloader()
            first, batches = loader._dataset[[0]], len(loader)
    if first is None or isinstance(first, Exception):
        first = processor._example(outline.trained)
    if first is None:
        raise Uncountable("only its files, which cannot be read here, give the shape of a batch")
    return Sample(_repeated(first, math.ceil(processor._batch_size / ranks)), processor._batch_size, batches)


def _of_plain(processor: PlainProcessor, ranks: int) -> Sample:
    try:
        loader = processor.create_dataloader()
        size = samples_in(batch := next(iter(loader)))
    except Exception as error:
        raise Uncountable(f"its data gives no batch yet ({error!r:.200})") from error
    return Sample(_repeated(batch, math.ceil(size / ranks)), size, sized_len(loader))


def _of_tokens(outline: Outline, processor: GptHDF5MapDataProcessor, ranks: int) -> Sample:
    length, batches = processor._planned_length(), None
    with contextlib.suppress(OSError, ValueError):
        if processor._opens_quickly:
            loader = processor.create_dataloader()
            if not isinstance(first := loader._dataset[[0]], Exception):
                length, batches = first["input_ids"].shape[-1], len(loader)
    length = getattr(outline.data, "_length", None) or length or longest_sequence(outline.model)
    if length is None:
        raise Uncountable("neither the data nor the model gives a length. Set max_sequence_length")
    tokens = torch.empty(math.ceil(processor._batch_size / ranks), length, dtype=torch.long, device="meta")
    return Sample(dict.fromkeys(("input_ids", "attention_mask", "labels"), tokens), processor._batch_size, batches)


def _own_batch(outline: Outline, hook: str) -> tuple[Any, int | None]:
    """And the number of batches. `prepare_data` is left out, since it may download."""
    builder, model = outline.phase.builder, outline.model
    data = outline.data or (None if builder.config.batches else builder.build_data())

    def owner(name: str) -> Any:
        return data if data is not None and is_overridden(name, data) else model

    owner(hook).trainer = outline.trainer
    owner(hook).setup(outline.command)
    loaders = CombinedLoader(
        getattr(owner(hook), hook)(), "max_size_cycle" if outline.command == "fit" else "sequential"
    )
    batch = next(iter(loaders))[0]
    for name in ("on_before_batch_transfer", "on_after_batch_transfer"):
        batch = getattr(owner(name), name)(batch, 0)
    return batch, sized_len(loaders)


def accumulation_of(outline: Outline) -> int:
    if outline.command != "fit":
        return 1
    owner = outline.owner
    return int(owner.grad_accum.grad_accum_steps if owner else outline.trainer.accumulate_grad_batches)


def steps_of(outline: Outline, batches: int | None, first: int) -> int | None:
    """Of a phase that starts at the global step ``first``. None if that takes the length of data that is not here."""
    trainer, command, owner = outline.trainer, outline.command, outline.owner
    if owner is not None:
        if command != "fit":
            return owner.loop.eval_steps or batches
        return None if owner.loop.num_epochs and not batches else owner.loop._steps(first, batches)
    limit = getattr(trainer, f"limit_{SPLIT_OF_STAGE[command]}_batches")
    batches = min(limit, batches or limit) if isinstance(limit, int) else batches and int(limit * batches)
    if command != "fit":
        return batches
    limits = [max(trainer.max_steps - first, 0)] * (trainer.max_steps >= 0)
    if batches and (trainer.max_epochs or -1) > 0:
        limits.append((trainer.max_epochs or 0) * math.ceil(batches / trainer.accumulate_grad_batches))
    return min(limits, default=None)
