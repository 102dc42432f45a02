"""The next-token loss and its two scalings."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from lightning_wse.models._checks import check_indices
from lightning_wse.models._dtypes import widened

_KEYS = ("input_ids", "attention_mask", "labels")
_PACKING_KEYS = ("attention_span", "position_ids")
NO_LABEL = -100  # The convention of torch and transformers.
# In a micro-batch, its part of the whole batch's count.
NUM_TOKENS = "_num_tokens"


def check_batch(batch: Mapping[str, Tensor], vocab_size: int) -> None:
    if not isinstance(batch, Mapping) or any(key not in batch for key in _KEYS):
        found = f"the keys {list(batch)}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
        raise ValueError(f"A batch must be a mapping with the keys {list(_KEYS)}; found {found}.")
    shapes = {}
    for key in (key for key in (*_KEYS, *_PACKING_KEYS) if key in batch):
        if not isinstance(batch[key], Tensor):
            raise ValueError(f"The batch's {key} is a {type(batch[key]).__name__}. Collate it into one tensor.")
        shapes[key] = tuple(batch[key].shape)
    if len(set(shapes.values())) > 1:
        raise ValueError(f"The tensors of a batch must share one shape; found {shapes}.")
    labels = batch["labels"].long()
    unlabelled = (labels == NO_LABEL) & (batch["attention_mask"] == 0)
    check_indices("labels", labels.masked_fill(unlabelled, 0), "vocab_size", vocab_size)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Each token's, in at least fp32."""
    logits = widened(logits)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten().long(), reduction="none").view(labels.shape)


def log_partition(logits: Tensor) -> Tensor:
    """What the z-loss squares."""
    return widened(logits).logsumexp(dim=-1)


def smoothed_cross_entropy(logits: Tensor, labels: Tensor, share: float) -> Tensor:
    """Each token's, with that share of its label spread over all ids."""
    logits = widened(logits)
    return cross_entropy(logits, labels).lerp(log_partition(logits) - logits.mean(dim=-1), share)


def ratio(total: Tensor, count: Tensor) -> Tensor:
    """A wholly masked batch gives 0, where a NaN would spread to every weight."""
    return total / count.masked_fill(count == 0, 1)
