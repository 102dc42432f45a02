"""Norms of weights and gradients, which WSEStrategy takes while it streams them."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_wse.callbacks._view import TrainerView
from lightning_wse.plugin._strategy import engine_of
from lightning_wse.streaming._compact import stored
from lightning_wse.streaming._engine import Engine
from lightning_wse.streaming._norms import sum_of_squares
from lightning_wse.streaming._optimizer import parameters_of
from lightning_wse.streaming._shards import is_split, local, whole

_CLIPPING = "clipping"


def streaming_engine(trainer: TrainerView | pl.Trainer) -> Engine | None:
    """None where the tensors are already where the computing is done."""
    engine = engine_of(getattr(trainer._lightning if isinstance(trainer, TrainerView) else trainer, "strategy", None))
    return engine if engine is not None and engine.streams else None


def squares(
    trainer: TrainerView | pl.Trainer, tensors: Sequence[Tensor], may_wait: bool = False
) -> list[Callable[[], float]]:
    """For each tensor as it is now, a function that gives its sum of squares."""
    tensors = list(map(stored, tensors))
    if (engine := streaming_engine(trainer)) is not None:
        return engine.norms.squares(tensors, may_wait)
    # The norm of a split tensor stands in for it, and has the same sum of squares.
    tensors = [whole(torch.linalg.vector_norm(each.detach().float())) if is_split(each) else each for each in tensors]
    if all(each.is_cpu or each.is_sparse for each in tensors):
        sums = [sum_of_squares(each) for each in tensors]
    else:
        # One wait for the device, not one for each tensor.
        values = [each.detach().coalesce().values() if each.is_sparse else each.detach() for each in tensors]
        norms = [
            torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32)) for each in values
        ]
        sums = torch.stack([norm.to(norms[0].device) for norm in norms]).cpu().double().square().tolist()
    return [functools.partial(float, each) for each in sums]


def root_of(sums: Iterable[Callable[[], float]]) -> Tensor:
    return torch.tensor(math.sqrt(sum(each() for each in sums)), dtype=torch.float32, device="cpu")


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [each.grad for each in parameters_of(optimizer) if each.grad is not None]


def gradient_norm(trainer: pl.Trainer, optimizer: Optimizer) -> float:
    return math.sqrt(sum(each() for each in squares(trainer, _gradients(optimizer))))


def clip_exactly(trainer: pl.Trainer, optimizer: Optimizer, max_norm: float) -> None:
    """As Levanter does, without the 1e-6 that torch adds to the norm."""
    if (norm := gradient_norm(trainer, optimizer)) > max_norm:
        for gradient in _gradients(optimizer):
            local(stored(gradient)).mul_(max_norm / norm)


def expect_clipping(trainer: TrainerView) -> None:
    """Call before each backward pass. `clip_grad_norm` then finds the norms taken, and need not read the gradients."""
    if trainer.should_run_optimizer_step and (engine := streaming_engine(trainer)) is not None:
        engine.norms.expect_gradients(_CLIPPING)


def clip_grad_norm(trainer: TrainerView, parameters: Iterable[Tensor], max_norm: float) -> Tensor:
    """torch's `clip_grad_norm_`, but gradients that are within the limit are left alone. Returns their norm."""
    parameters = list(parameters)
    engine = streaming_engine(trainer)
    norm = root_of(squares(trainer, [each.grad for each in parameters if each.grad is not None]))
    # Written so that a NaN spreads, as it does in torch.
    if not max_norm / (norm + 1e-6) >= 1:
        scale = functools.partial(torch.nn.utils.clip_grads_with_norm_, parameters, max_norm, norm)
        scale() if engine is None else engine.on_host(scale)
    if engine is not None:
        engine.norms.release(_CLIPPING)
    return norm
