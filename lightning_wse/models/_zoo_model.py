"""What the Model Zoo models other than decoders share."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_wse.models._origin import Origin


class ZooModel(nn.Module):
    """Called with a batch, it returns the loss. In eval mode the batch also counts towards `eval_metrics`."""

    # False where a sample's loss depends on the others, so that micro-batches would change it.
    _bears_splitting = True
    _origin: Origin | None = None

    def __init__(self, config: Any) -> None:
        """``config`` is a dataclass of the constructor's keys, as they were given."""
        super().__init__()
        self.config = config

    def eval_metrics(self) -> dict[str, Metric]:
        """By tag, and the same objects on each call. The caller computes and resets them."""
        return self._metrics

    @functools.cached_property
    def _metrics(self) -> dict[str, Metric]:
        """Not submodules, so that no cast of the model rounds their sums."""
        return self._new_metrics()

    def _new_metrics(self) -> dict[str, Metric]:
        return {}

    def _update(self, tag: str, first: Tensor, *others: Any) -> None:
        """It does nothing in training, on the meta device, or for a metric that is switched off."""
        if not (self.training or first.is_meta) and tag in self._metrics:
            self._metrics[tag].to(first.device).update(first.detach(), *others)

    def _count_of(self, batch: Any) -> Tensor | None:
        """The divisor of a loss that is no mean over samples.

        With one, `forward` takes `num_tokens`, and divides by `batch.get(NUM_TOKENS, num_tokens)` if that is not None.
        Ranks and micro-batches then give the whole batch's loss.
        """
        return None

    def _keys(self) -> dict[str, Any]:
        """What builds this model again, as plain data."""
        given = dataclasses.asdict(self.config)
        return {each.name: given[each.name] for each in dataclasses.fields(self.config) if each.init}

    @classmethod
    def _from_file(cls, keys: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """A file's keys as the constructor takes them, and the dotted names of those that have no effect."""
        return keys, []


def entries(batch: Any, *names: str) -> list[Tensor]:
    """The usual cause of a missing one is a data processor of another family."""
    if not isinstance(batch, Mapping) or not all(isinstance(batch.get(name), Tensor) for name in names):
        found = f"the keys {list(batch)}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
        raise ValueError(
            f"A batch must have the tensors {list(names)}; found {found}. Use this model's data processor."
        )
    return [batch[name] for name in names]
