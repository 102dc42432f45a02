"""What one batch asks of any machine."""

import collections
import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass
class Layer:
    name: str
    # Elements by parameter name. A tied weight belongs to the first layer that has it.
    weights: dict[str, int] = dataclasses.field(default_factory=dict)
    # By the name of the weight that is multiplied, or "" for attention.
    forward_flops: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    backward_flops: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # The scores that a loss normalises.
    logits: int = 0
    # The share of the keys that a query sees.
    window_share: float = 1.0

    def flops(self, densities: Mapping[str, float]) -> tuple[float, float]:
        """Forward and backward, on a machine that skips zeros and hidden keys."""
        shares = collections.ChainMap({"": self.window_share}, densities)  # type: ignore[arg-type]
        forward, backward = (
            sum(count * shares.get(name, 1.0) for name, count in each.items())
            for each in (self.forward_flops, self.backward_flops)
        )
        return forward, backward


@dataclasses.dataclass
class Workload:
    samples: int
    # Of one sample, where the batch is made of tokens.
    length: int | None
    layers: list[Layer]
    trainable: set[str]
    # The bytes that are kept for backward, and the most that are in use besides them.
    saved_bytes: int = 0
    working_bytes: int = 0
    # The elements of the largest tensor that enters a layer, and of all that are kept.
    widest_input: int = 0
    saved_elements: int = 0
    # What a CPU or GPU does besides multiplying.
    operations: int = 0
    moved_bytes: int = 0
    fused_attention_flops: int = 0

    @property
    def flops(self) -> int:
        """Dense, and with no saving for causal attention, as published figures count them."""
        return sum(each.forward_flops.total() + each.backward_flops.total() for each in self.layers)
