"""One sparse weight: its mask, and what that does to the weight, its gradient and its optimizer state."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_wse.sparsity._algorithms import SparsityAlgorithm
from lightning_wse.streaming import _torch
from lightning_wse.streaming._compact import compacted
from lightning_wse.streaming._engine import Engine
from lightning_wse.streaming._pattern import MOST_DENSITY, Pattern, patterns
from lightning_wse.streaming._shards import is_split, whole

States = Iterable[dict[str, Any]]


class Masked:
    """It has a ``pattern`` where the engine harvests the zeros, and otherwise a plain mask."""

    def __init__(self, weight: Tensor, algorithm: SparsityAlgorithm) -> None:
        self.weight, self.algorithm = weight, algorithm
        self.live = weight.numel()
        self.pattern: Pattern | None = None
        self._pruned: Tensor | None = None
        self.wants_dense_gradient = False
        self.dense_gradient: Tensor | None = None
        self._version = -1
        self._is_training = False

    @property
    def has_mask(self) -> bool:
        return self.pattern is not None or self._pruned is not None

    @property
    def density(self) -> float:
        return self.live / max(self.weight.numel(), 1)

    @property
    def is_sharded(self) -> bool:
        return is_split(self.weight)

    def mask(self, *, kept: bool = False) -> Tensor:
        if self.pattern is not None:
            return self.pattern.mask(kept=kept)
        assert self._pruned is not None
        return ~whole(self._pruned)

    def _like_weight(self, tensor: Tensor) -> Tensor:
        weight: Any = self.weight
        if not self.is_sharded:
            return tensor.to(weight.device)
        from torch.distributed.tensor import distribute_tensor  # Slow to import.

        return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)

    def suits_pattern(self, engine: Engine | None) -> bool:
        return engine is not None and engine.harvests(self.weight) and 0 < self.density <= MOST_DENSITY

    def set_mask(self, mask: Tensor, states: States, engine: Engine | None) -> None:
        states = list(states)
        self.expand(states)
        pruned, self.live = self._like_weight(~mask), int(mask.sum())
        self.weight.detach().masked_fill_(pruned, 0)
        self.forget_mask()
        if engine is not None and self.suits_pattern(engine):
            self.pattern = engine.pattern_of(self.weight, ~pruned)
        else:
            self._pruned = pruned if engine is None else engine.take_in(pruned)
        self.fit(states)
        self._publish()
        self._version = _torch.version(self.weight)

    def forget_mask(self) -> None:
        self.pattern = self._pruned = None
        self._publish()

    def expand(self, states: States) -> None:
        if (pattern := self.pattern) is None:
            return
        for state in states:
            state |= {name: pattern.expand(each, kept=True) for name, each in state.items() if pattern.is_compact(each)}

    def fit(self, states: States) -> None:
        """Leaves optimizer state for the live entries only."""
        for state in states:
            if self.pattern is not None:
                self.pattern.compact_state(state)
            for each in state.values() if self._pruned is not None else ():
                if isinstance(each, Tensor) and each.shape == self.weight.shape:
                    each.masked_fill_(self._pruned_on(each), 0)

    def _pruned_on(self, tensor: Tensor) -> Tensor:
        """Lightning moves a model after loading it."""
        assert self._pruned is not None
        self._pruned = self._pruned.to(tensor.device)
        return self._pruned

    def after_step(self) -> None:
        if self.pattern is None:
            self.weight.detach().masked_fill_(self._pruned_on(self.weight), 0)
        self._version = _torch.version(self.weight)

    def undo_edits(self) -> None:
        """Before a forward pass, in case other code has written to the pruned entries."""
        if self._version != _torch.version(self.weight):
            if self.pattern is not None:
                self.weight.detach().masked_fill_(~self.mask(), 0)
            self.after_step()

    def _publish(self) -> None:
        patterns.pop(self.weight, None)
        if self._is_training and self.pattern is not None:
            patterns[self.weight] = self.pattern

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        weight, is_frozen = self.weight, not self.weight.requires_grad
        with contextlib.ExitStack() as stack:
            stack.callback(self._publish)
            stack.callback(setattr, self, "_is_training", False)
            self._is_training = True
            self._publish()
            weight.requires_grad_()  # A hook needs it, and a frozen weight may thaw later.
            if self.is_sharded:
                stack.enter_context(weight.register_post_accumulate_grad_hook(self._mask_shard))
            else:
                stack.enter_context(_torch.register_first_hook(weight, self._masked))
            weight.requires_grad_(not is_frozen)
            yield

    def _masked(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        with _torch.without_function_modes():
            gradient = gradient.to_dense() if gradient.is_sparse else gradient
            if self.wants_dense_gradient:
                self._set_aside(gradient.detach())
            if self.pattern is not None and not gradient.requires_grad:
                return compacted(gradient, self.pattern)
            return gradient.masked_fill(~self.mask() if self._pruned is None else self._pruned_on(gradient), 0)

    def _set_aside(self, gradient: Tensor) -> None:
        # The sum lasts as long as the masked one does.
        if self.dense_gradient is not None and self.weight.grad is not None:
            self.dense_gradient += gradient.to(self.dense_gradient.device)
        else:
            self.dense_gradient = gradient.clone() if self.pattern is None else self.pattern.copy(gradient)

    def _mask_shard(self, weight: Tensor) -> None:
        """FSDP shows a gradient only once it is averaged, and added to the masked ones before it."""
        assert weight.grad is not None
        pruned = self._pruned_on(weight)
        if self.wants_dense_gradient:
            earlier = 0 if self.dense_gradient is None else self.dense_gradient.masked_fill(~pruned, 0)
            self.dense_gradient = weight.grad + earlier
        weight.grad.masked_fill_(pruned, 0)

    def take_dense_gradient(self) -> Tensor | None:
        """Summed over the ranks."""
        gradient, self.dense_gradient = self.dense_gradient, None
        if self.is_sharded or not (dist.is_available() and dist.is_initialized()):
            return None if gradient is None else whole(gradient)
        device = "cuda" if dist.get_backend() == "nccl" else self.weight.device
        total = (torch.zeros_like(self.weight) if gradient is None else gradient).to(device).contiguous()
        dist.all_reduce(total)
        return total.to(self.weight.device) if total.any() else None
