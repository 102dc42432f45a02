"""The next-token loss and its two scalings."""

import warnings
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_wse.models._checks import check_choice, check_positive

_KEYS = ("input_ids", "attention_mask", "labels")
_PACKING_KEYS = ("attention_span", "position_ids")


def check_batch(batch: Mapping[str, Tensor]) -> None:
    if not isinstance(batch, Mapping) or any(key not in batch for key in _KEYS):
        found = f"the keys {list(batch)}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
        raise ValueError(f"A batch must be a mapping with the keys {list(_KEYS)}; found {found}.")
    shapes = {key: tuple(batch[key].shape) for key in _KEYS}
    if len(set(shapes.values())) > 1:
        raise ValueError(f"The tensors of a batch must share one shape; found {shapes}.")
    for key in _PACKING_KEYS:
        if key in batch:
            raise ValueError(f"The batch has {key!r}, but this model treats each row as one document. Remove the key.")


class LanguageModelLoss(nn.Module):
    def __init__(self, *, scaling: str, weight: float) -> None:
        super().__init__()
        check_choice("loss_scaling", scaling, ("num_tokens", "batch_size"))
        check_positive(loss_weight=weight)
        if scaling == "num_tokens" and weight != 1:
            warnings.warn(f"loss_weight={weight} is reset to 1: it needs loss_scaling='batch_size'.", stacklevel=3)
            weight = 1.0
        self.scaling = scaling
        self.loss_weight = weight

    def forward(self, logits: Tensor, labels: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The scaled loss, and each token's cross-entropy times its mask."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        entropy = F.cross_entropy(logits.flatten(0, 1), labels.flatten().long(), reduction="none")
        token_losses = entropy.view(labels.shape) * mask
        if self.scaling == "batch_size":
            return token_losses.sum() * (self.loss_weight / len(labels)), token_losses
        tokens = mask.sum(dtype=token_losses.dtype)
        # A wholly masked batch gives 0, where a NaN would spread to every weight.
        return token_losses.sum() / tokens.masked_fill(tokens == 0, 1), token_losses
