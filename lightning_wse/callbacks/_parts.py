"""Cuts a batch into micro-batches whose weighted losses add up to its own, and joins their outputs."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_wse.callbacks._base import Outputs
from lightning_wse.loggers._rates import samples_in
from lightning_wse.models._decoder import Decoder
from lightning_wse.models._loss import NO_LABEL, NUM_TOKENS
from lightning_wse.models._transformers_decoder import TransformersDecoder

_HOOK = "micro_batch_weight"


class Part(NamedTuple):
    batch: Any
    # Of the whole batch's loss.
    share: float


def split(model: nn.Module, batch: Any, size: int) -> list[Part]:
    count = samples_in(batch)
    batches = [_rows(batch, slice(start, start + size), count) for start in range(0, count, size)]
    ours = any(isinstance(each, (Decoder, TransformersDecoder)) for each in model.modules())
    if ours and not hasattr(model, _HOOK) and isinstance(batch, Mapping) and "attention_mask" in batch:
        # The routers' loss is a mean over rows, so the parts are weighted by rows and told what to divide by.
        tokens = batch.get(NUM_TOKENS, batch["attention_mask"].sum())
        shares = [samples_in(each) / count for each in batches]
        return [Part({**each, NUM_TOKENS: tokens * share}, share) for each, share in zip(batches, shares, strict=True)]
    weights = _weights(model, batch, batches)
    # A part with nothing to score would give a NaN.
    parts = [Part(each, weight / sum(weights)) for each, weight in zip(batches, weights, strict=True) if weight]
    return parts or [Part(batches[0], 1.0)]


def _rows(batch: Any, rows: slice, count: int) -> Any:
    def cut(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            if len(value) == count and all(isinstance(each, (str, bytes, int, float)) for each in value):
                return value[rows]
            items = [_rows(each, rows, count) for each in value]
            return value._make(items) if hasattr(value, "_make") else type(value)(items)
        if value.shape[:1] not in ((), (1,), (count,)):
            raise ValueError(
                f"micro_batch_size: a batch of {count} samples holds an array of shape {list(value.shape)}. To be "
                "split, each must have the samples on its first axis. Otherwise set micro_batch_size to null."
            )
        return value[rows] if value.shape[:1] == (count,) else value

    return apply_to_collection(batch, (Tensor, np.ndarray, list, tuple), cut, allow_frozen=True)


def _weights(model: nn.Module, batch: Any, batches: list[Any]) -> list[float]:
    """What the mean loss of each part has been divided by."""
    if hasattr(model, _HOOK):
        return [float(getattr(model, _HOOK)(each)) for each in batches]
    named = batch if isinstance(batch, Mapping) else {}
    if isinstance(labels := named.get("labels"), Tensor) and (labels == NO_LABEL).any():
        # transformers' causal models shift the labels, and so never score the first.
        shifts = any(type(each).__name__.endswith(("ForCausalLM", "LMHeadModel")) for each in model.modules())
        return [float((each["labels"][..., int(shifts) :] != NO_LABEL).sum()) for each in batches]
    for key in ("loss_mask", "attention_mask"):
        if isinstance(mask := named.get(key), Tensor) and mask.dim() == 2 and len(mask.sum(1).unique()) > 1:
            rank_zero_warn(
                f"Micro-batches are weighted by their samples, though {key} differs among those. If the loss is a "
                f"mean over tokens, give the model a method {_HOOK}(batch) that returns their number."
            )
    return [samples_in(each) for each in batches]


def joined(outputs: Sequence[Outputs], parts: Sequence[Part]) -> Outputs:
    """Single floats are averaged, single integers added, and rows put together. The rest is the last part's."""
    result = copy.copy(outputs[-1])
    for key in {key for each in outputs for key in each}:
        found = [(each[key], part) for each, part in zip(outputs, parts, strict=True) if each.get(key) is not None]
        values = [value for value, _ in found]
        if not values or not all(isinstance(each, (Tensor, float)) for each in values):
            continue
        if key == "loss" or not getattr(values[0], "shape", ()):
            counts = isinstance(values[0], Tensor) and not values[0].is_floating_point()
            result[key] = sum(values) if counts else sum(value * part.share for value, part in found)
        elif all(value.shape == (samples_in(part.batch), *values[0].shape[1:]) for value, part in found):
            result[key] = torch.cat(values)
    return result


def detached(outputs: Outputs) -> Outputs:
    return {key: value.detach() if isinstance(value, Tensor) else value for key, value in outputs.items()}
