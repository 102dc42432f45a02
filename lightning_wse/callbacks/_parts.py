"""Cuts a batch into micro-batches whose weighted losses add up to its own, and joins their outputs."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_wse.callbacks._base import Outputs
from lightning_wse.callbacks._workloads import is_ours, tensors_of
from lightning_wse.loggers._rates import samples_in
from lightning_wse.models._decoder import Decoder
from lightning_wse.models._loss import NO_LABEL, NUM_TOKENS
from lightning_wse.models._transformers_decoder import TransformersDecoder
from lightning_wse.models._zoo_model import ZooModel

_ARRAYS = (Tensor, np.ndarray)
_HOOK = "micro_batch_weight"


class Part(NamedTuple):
    batch: Any
    # Of the whole batch's loss.
    share: float


def split(model: nn.Module, batch: Any, size: int, by_samples: bool = False) -> list[Part]:
    """``by_samples`` gives the plain mean of the parts' losses instead."""
    count = samples_in(batch)
    starts = [*range(0, count, size)]
    if by_samples:
        return [Part(_rows(batch, slice(at, at + size), count), min(size, count - at) / count) for at in starts]
    weights = _weights(model, batch, [_rows(batch, slice(start, start + size), count) for start in starts])
    # A part with nothing to score would give a NaN, so it joins its neighbour.
    scored = [(start, weight) for start, weight in zip(starts, weights, strict=True) if weight] or [(0, 1.0)]
    bounds = itertools.pairwise([0, *(start for start, _ in scored[1:]), count])
    shares = [weight / sum(each for _, each in scored) for _, weight in scored]
    parts = [Part(_rows(batch, slice(*rows), count), share) for rows, share in zip(bounds, shares, strict=True)]
    if (tokens := divisor_of(model, batch)) is None:
        return parts
    # With this divisor, a mean over tokens comes out right whatever the shares are.
    tokens = batch.get(NUM_TOKENS, tokens)
    return [Part({**part.batch, NUM_TOKENS: tokens * part.share}, part.share) for part in parts]


def divisor_of(model: nn.Module, batch: Any) -> Tensor | None:
    """Of a model of ours whose loss may be a mean over tokens."""
    if isinstance(model, ZooModel):
        return model._count_of(batch)
    return batch["attention_mask"].sum() if _decoders(model, batch) else None


def _decoders(model: nn.Module, batch: Any) -> list[Decoder | TransformersDecoder]:
    if not (isinstance(batch, Mapping) and "attention_mask" in batch):
        return []
    return [each for each in model.modules() if isinstance(each, (Decoder, TransformersDecoder))]


def _is_by_sample(items: Sequence[Any], count: int) -> bool:
    """Whether it has an item for each sample, and not for each field."""
    return len(items) == count and {each.shape[:1] for each in tensors_of([*items], _ARRAYS)} != {(count,)}


def _rebuilt(like: Any, items: list[Any]) -> Any:
    return like._make(items) if hasattr(like, "_make") else type(like)(items)


def _rows(batch: Any, rows: slice, count: int) -> Any:
    def cut(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            by_sample = _is_by_sample(value, count) and not hasattr(value, "_make")
            return value[rows] if by_sample else _rebuilt(value, [_rows(each, rows, count) for each in value])
        if value.shape[:1] not in ((), (1,), (count,)):
            raise ValueError(
                f"micro_batch_size: a batch of {count} samples holds an array of shape {list(value.shape)}. To be "
                "split, each must have the samples on its first axis. Otherwise set micro_batch_size to null."
            )
        return value[rows] if value.shape[:1] == (count,) else value

    return apply_to_collection(batch, (*_ARRAYS, list, tuple), cut, allow_frozen=True)


def _weights(model: nn.Module, batch: Any, batches: list[Any]) -> list[float]:
    """What the mean loss of each part has been divided by."""
    if hasattr(model, _HOOK):
        return [float(getattr(model, _HOOK)(each)) for each in batches]
    if isinstance(model, ZooModel):
        return [samples_in(each) for each in batches]
    if decoders := _decoders(model, batch):
        # The routers' loss is a mean over rows. A loss that the user builds around a decoder is likely one over tokens.
        by_rows = is_ours(model) or any(
            each.config.moe or each.config.loss_scaling != "num_tokens" for each in decoders
        )
        return [samples_in(each) if by_rows else float(each["attention_mask"].sum()) for each in batches]
    for labels in tensors_of(batch):
        if labels.dtype in (torch.int32, torch.int64) and (labels == NO_LABEL).any():
            # transformers' causal models shift the labels, and so never score the first.
            shifts = any(type(each).__name__.endswith(("ForCausalLM", "LMHeadModel")) for each in model.modules())
            parts = labels.split([*map(samples_in, batches)])
            return [float((each[..., int(shifts) :] != NO_LABEL).sum()) for each in parts]
    for key in ("loss_mask", "attention_mask") if isinstance(batch, Mapping) else ():
        if isinstance(mask := batch.get(key), Tensor) and mask.dim() == 2 and len(mask.sum(1).unique()) > 1:
            rank_zero_warn(
                f"Micro-batches are weighted by their samples, though {key} differs among those. If the loss is a "
                f"mean over tokens, give the model a method {_HOOK}(batch) that returns their number."
            )
    return [samples_in(each) for each in batches]


def joined(values: Sequence[Any], parts: Sequence[Part]) -> Any:
    """Single floats are averaged, single integers added, and rows put together. The rest is the last part's."""
    found = [(value, part) for value, part in zip(values, parts, strict=True) if value is not None]
    if not found:
        return None
    values, parts = zip(*found, strict=True)
    last, counts = values[-1], [samples_in(part.batch) for part in parts]
    if len(set(map(type, values))) > 1 or isinstance(last, bool):
        return last
    if isinstance(last, Mapping):
        keys = dict.fromkeys(key for each in values for key in each)
        return {key: joined([each.get(key) for each in values], parts) for key in keys}
    if isinstance(last, (list, tuple)):
        if all(map(_is_by_sample, values, counts)) and not hasattr(last, "_make"):
            return type(last)(itertools.chain(*values))
        alike = len(set(map(len, values))) == 1
        return _rebuilt(last, [joined(each, parts) for each in zip(*values, strict=True)]) if alike else last
    if not isinstance(last, (*_ARRAYS, int, float)):
        return last
    shapes = [tuple(getattr(each, "shape", ())) for each in values]
    if shapes[0] and all(shape == (count, *shapes[0][1:]) for shape, count in zip(shapes, counts, strict=True)):
        return torch.cat([*values]) if isinstance(last, Tensor) else np.concatenate(values)
    if any(math.prod(shape) != 1 for shape in shapes):
        return last
    return (
        sum(value * part.share for value, part in found) if torch.as_tensor(last).is_floating_point() else sum(values)
    )


def detached(outputs: Outputs) -> Outputs:
    """A loss also loses its axes, or it might be taken for a row."""
    outputs = {key: value.detach() if isinstance(value, Tensor) else value for key, value in outputs.items()}
    return outputs | ({"loss": loss.squeeze()} if isinstance(loss := outputs.get("loss"), Tensor) else {})
