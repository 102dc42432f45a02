"""Keeps a model sparse as its optimizers step."""

import contextlib
import functools
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_wse.sparsity._algorithms import DynamicSparsityAlgorithm, SparsityAlgorithm
from lightning_wse.sparsity._configuration import assigned
from lightning_wse.sparsity._masked import Masked
from lightning_wse.streaming._engine import Engine
from lightning_wse.streaming._optimizer import parameters_of
from lightning_wse.streaming._shards import whole

Value = TypeVar("Value")


def from_rank_zero(value: Value) -> Value:
    box = [value]
    if dist.is_available() and dist.is_initialized():
        dist.broadcast_object_list(box)
    return box[0]


def made_by(
    algorithm: SparsityAlgorithm, make: Callable[[], Any], name: str, like: Tensor, seed: int, step: int
) -> Tensor:
    """The random numbers depend on nothing but the seed, the name and the step, and training's stay where they are."""
    algorithm.step = step
    algorithm.generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name} {step}".encode()))
    return checked(make(), name, like, f"{type(algorithm).__name__} made")


def checked(mask: Any, name: str, weight: Tensor, source: str) -> Tensor:
    if not (isinstance(mask, Tensor) and mask.shape == weight.shape and mask.dtype is torch.bool):
        found = f"{mask.dtype} of shape {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"sparsity: the mask of {name} that {source} is a {found}. It must be a torch.bool of the weight's shape, "
            f"{list(weight.shape)}."
        )
    return mask


class Sparsifier:
    def __init__(self, algorithms: list[SparsityAlgorithm], model: nn.Module) -> None:
        self.weights = {name: Masked(*pair) for name, pair in assigned(algorithms, model).items()}
        self.step = 0
        self.seed: int | None = None
        self.engine: Engine | None = None
        # Those whose state may be compact, and those that are training now.
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._optimizers: Sequence[Optimizer] = ()

    def on_host(self, work: Callable[[], Value]) -> Value:
        with torch.inference_mode(False), torch.no_grad():
            return work() if self.engine is None else self.engine.on_host(work)

    def _states(self, own: Masked) -> list[dict[str, Any]]:
        return [each.state[own.weight] for each in self._known if own.weight in each.state]

    def set_masks(self, masks: Mapping[str, Tensor]) -> None:
        def work() -> None:
            for name, mask in masks.items():
                own = self.weights[name]
                own.set_mask(checked(mask, name, own.weight, "the checkpoint has"), self._states(own), self.engine)

        self.on_host(work)
        if others := [
            name for name in masks if self.weights[name].algorithm._differs(self.weights[name].live, masks[name])
        ]:
            own = self.weights[others[0]]
            warnings.warn(
                f"sparsity: {len(others)} saved masks are kept, although their level is not the one asked for. That of "
                f"{others[0]} is {1 - own.density:.3g}, not {own.algorithm._target(0):g}. To change a level, use gmp, "
                "or `checkpoint convert --sparsity`.",
                stacklevel=2,
            )

    def forget_masks(self, names: Sequence[str]) -> None:
        for name in names:
            own = self.weights[name]
            own.expand(self._states(own))
            own.forget_mask()

    def masks(self) -> dict[str, Tensor]:
        return self.on_host(lambda: {name: own.mask(kept=True) for name, own in self.weights.items() if own.has_mask})

    def prepare(self) -> None:
        """Before a forward pass. Every rank calls it."""
        if self.seed is None:
            self.seed = from_rank_zero(torch.initial_seed() % 2**32)
        self.on_host(self._prepare)

    def _prepare(self) -> None:
        for name, own in self.weights.items():
            algorithm = own.algorithm
            if not own.has_mask:
                weight, latest = whole(own.weight.detach()), algorithm._updates.latest(self.step)
                if latest is None:
                    own.set_mask(torch.ones_like(weight, dtype=torch.bool), (), self.engine)
                else:
                    self._change(name, functools.partial(algorithm.init_mask, weight, algorithm._target(latest)))
            own.undo_edits()
            wanted = getattr(algorithm, "needs_dense_gradient", False) and self.step + 1 in algorithm._updates
            own.wants_dense_gradient = wanted

    def _change(self, name: str, make: Callable[[], Tensor]) -> None:
        own = self.weights[name]
        mask = made_by(own.algorithm, make, name, own.weight, self.seed or 0, self.step)
        own.set_mask(mask, self._states(own), self.engine)

    @contextlib.contextmanager
    def training(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        for optimizer in optimizers:
            if optimizer not in self._known:
                self._known.add(optimizer)
                # These stay, for the checkpoints and the steps that come after this run.
                optimizer.register_state_dict_post_hook(self._with_dense_state)
                optimizer.register_step_pre_hook(self._before_step)
        self.prepare()
        self.on_host(self._fit)
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_optimizers", ())
            self._optimizers = optimizers
            for own in self.weights.values():
                stack.enter_context(own.training())
            for optimizer in optimizers:
                stack.enter_context(optimizer.register_step_post_hook(self._after_step))
            yield

    def _fit(self) -> None:
        """Only now are the optimizers known, and any state that they have loaded."""
        for own in self.weights.values():
            if own.suits_pattern(self.engine) != (own.pattern is not None):
                own.set_mask(own.mask(), self._states(own), self.engine)
            own.fit(self._states(own))

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        for own in self.weights.values() if optimizer not in self._optimizers else ():
            own.expand([optimizer.state.get(own.weight, {})])

    def _with_dense_state(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        by_weight, states = dict(zip(parameters_of(optimizer), keys, strict=True)), state_dict["state"]
        for own in self.weights.values():
            if (key := by_weight.get(own.weight)) in states:
                states[key] = dict(states[key])
                self.on_host(functools.partial(own.expand, [states[key]]))

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        # A loss scaler leaves it to a fused optimizer to skip its own step.
        if not getattr(optimizer, "found_inf", False):
            self.on_host(functools.partial(self._advance, optimizer))

    def _advance(self, optimizer: Optimizer) -> None:
        trained = {each: set(parameters_of(each)) for each in self._optimizers}
        for own in self.weights.values():
            if own.weight in trained[optimizer]:
                own.after_step()
        # Of several optimizers, the last that has a sparse weight counts the steps.
        holders = [each for each in trained if any(own.weight in trained[each] for own in self.weights.values())]
        if optimizer is not (holders or self._optimizers)[-1]:
            return
        self.step += 1
        for name, own in self.weights.items():
            algorithm = own.algorithm
            if isinstance(algorithm, DynamicSparsityAlgorithm) and self.step in algorithm._updates:
                own.fit(self._states(own))  # Some optimizers move the state of an entry that has no gradient.
                weight = whole(own.weight.detach())
                weight.grad = own.take_dense_gradient() if algorithm.needs_dense_gradient else None
                self._change(
                    name, functools.partial(algorithm.update_mask, weight, own.mask(), algorithm._target(self.step))
                )
        self._prepare()

    def drop_dense_gradients(self) -> None:
        """When a step is over, which a loss scaler may have skipped."""
        for own in self.weights.values():
            own.dense_gradient = None
