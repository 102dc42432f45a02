"""Which entries of a weight are live, at the start and as training goes on."""

import functools
import statistics
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_wse._checks import check_choice, is_integer
from lightning_wse.sparsity import _selection
from lightning_wse.sparsity._filters import Filter, GivenFilter
from lightning_wse.sparsity._schedules import GivenValue, Schedule, Updates

InitMethod = Literal["random", "topk", "from_zeros", "checkerboard"] | Callable[[Tensor, float], Tensor]
Kernel = Literal["auto", "sparse", "dense"]

_INIT_METHODS = ("random", "topk", "from_zeros", "checkerboard")


def _choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    check_choice(name, lowered := str(value).lower(), choices)
    return lowered


class SparsityAlgorithm:
    """Masks that never change. It holds only settings, so one object can serve many weights and runs.

    Args:
        sparsity: The share of zeros in each weight.
        init_method: How the first mask is made, or a function of a weight and that share.
        param_filter: A glob on whole names, several, or a function of a name and a weight. By default the matrices,
            but not embeddings, norms or the output layer.
        kernel: What linear layers multiply with. "auto" takes sparse kernels where a measurement shows that they win.
    """

    # While a mask is being made: the optimizer steps so far, and random numbers that all ranks and restarts share.
    step: int
    generator: torch.Generator

    def __init__(
        self,
        sparsity: GivenValue,
        *,
        init_method: InitMethod = "random",
        param_filter: GivenFilter = None,
        kernel: Kernel = "auto",
    ) -> None:
        self._level = Schedule("sparsity", sparsity, below_one=True)
        self._updates = Updates({"steps": [0]})
        self._init_method = init_method if callable(init_method) else _choice("init_method", init_method, _INIT_METHODS)
        self._filter = Filter("sparsity", param_filter)
        self._kernel = _choice("kernel", kernel, ("auto", "sparse", "dense"))
        if not (self._level.is_constant or isinstance(self, DynamicSparsityAlgorithm)):
            raise ValueError(f"sparsity: static masks take one number, and not {sparsity!r:.80}. Use gmp, set or rigl.")

    def init_mask(self, p: Tensor, sparsity: float) -> Tensor:
        """True where an entry is live."""
        if callable(self._init_method):
            return self._init_method(p, sparsity)
        if self._init_method == "from_zeros":
            return p != 0
        if self._init_method == "checkerboard":
            return _selection.checkerboard(p, sparsity)
        scores = p.abs() if self._init_method == "topk" else self._random(p)
        return _selection.largest(scores, _selection.count_kept(sparsity, p.numel()))

    def _random(self, p: Tensor) -> Tensor:
        return torch.rand(p.shape, generator=self.generator, dtype=torch.float32, device="cpu").to(p.device)

    def _check(self, name: str, weight: Tensor) -> None:
        """Raises if this weight does not suit the settings."""

    def _differs(self, live: int, mask: Tensor) -> bool:
        """Whether a saved mask would hold a static run at another level for good."""
        sets_level = self._init_method in ("random", "topk") and not isinstance(self, DynamicSparsityAlgorithm)
        return sets_level and abs(live - _selection.count_kept(self._target(0), mask.numel())) > 1

    def _target(self, step: int) -> float:
        return self._level(step, self._updates.before(step))

    def _densities(self, steps: int | None) -> tuple[float, float]:
        """The mean and the greatest, over a run of that many steps."""
        latest = [self._updates.latest((steps or 1) * at // 100) for at in range(100)]
        densities = [1.0 if at is None else 1 - self._target(at) for at in latest]
        return statistics.mean(densities), max(densities)


class DynamicSparsityAlgorithm(SparsityAlgorithm):
    """Subclass it and define `update_mask`.

    Args:
        sparsity: A share, a list with one for each update, or a schedule such as `{"type": "linear", ...}`.
        update: `freq`, `start` and `stop`, or `steps`. By default every step. Without step 0, the run begins dense.
    """

    # If it is true, `p.grad` in `update_mask` is the unmasked gradient of the last step, over all ranks.
    needs_dense_gradient = False

    def __init__(self, sparsity: GivenValue, *, update: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(sparsity, **kwargs)
        self._updates = Updates(update)

    def update_mask(self, p: Tensor, mask: Tensor, sparsity: float) -> Tensor:
        """The next mask, after an optimizer step. It must come out the same on every rank."""
        raise NotImplementedError(f"{type(self).__name__} must define update_mask.")


class Static(SparsityAlgorithm):
    """Keeps its first masks."""


class GMP(DynamicSparsityAlgorithm):
    """Gradual magnitude pruning: each update keeps the largest entries."""

    def __init__(self, sparsity: GivenValue, **kwargs: Any) -> None:
        super().__init__(sparsity, **kwargs)
        if self._level.is_constant:
            raise ValueError("sparsity: gmp needs a level that changes. Give it a schedule, or use static.")

    def update_mask(self, p: Tensor, mask: Tensor, sparsity: float) -> Tensor:
        return _selection.largest(p.abs(), _selection.count_kept(sparsity, p.numel()))


class SET(DynamicSparsityAlgorithm):
    """Sparse evolutionary training: each update drops the smallest entries, and regrows others at random.

    Args:
        drop_fraction: The share of the live entries that are dropped, or a schedule.
    """

    def __init__(self, sparsity: GivenValue, *, drop_fraction: GivenValue = 0.3, **kwargs: Any) -> None:
        super().__init__(sparsity, **kwargs)
        self._drop_fraction = Schedule("drop_fraction", drop_fraction, below_one=False)

    def _regrown(self, sparsity: float, p: Tensor, mask: Tensor, scores: Tensor) -> Tensor:
        # Step 0 makes the first mask, and drops nothing.
        fraction = self._drop_fraction(self.step, self._updates.before(self.step) - (0 in self._updates))
        return _selection.regrown(p, mask, scores, sparsity, fraction)

    def update_mask(self, p: Tensor, mask: Tensor, sparsity: float) -> Tensor:
        return self._regrown(sparsity, p, mask, self._random(p))


class RigL(SET):
    """As SET, but it regrows where the gradient is largest.

    Args:
        balance_in_groups: Keeps the same share in each of that many equal slices of the inputs.
        balance_out_groups: The same, for the outputs.
    """

    needs_dense_gradient = True

    def __init__(
        self,
        sparsity: GivenValue,
        *,
        balance_in_groups: int | None = None,
        balance_out_groups: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(sparsity, **kwargs)
        if balance_in_groups is not None and balance_out_groups is not None:
            raise ValueError("Give one of balance_in_groups and balance_out_groups.")
        self._axis, groups = (0, balance_out_groups) if balance_in_groups is None else (-1, balance_in_groups)
        if groups is not None and not is_integer(groups, 1):
            raise ValueError(f"The number of balanced groups must be a positive integer, not {groups!r:.80}.")
        self._groups = groups or 1

    def _check(self, name: str, weight: Tensor) -> None:
        if weight.shape[self._axis] % self._groups:
            raise ValueError(
                f"sparsity: {name} has {weight.shape[self._axis]} {'in' if self._axis else 'out'}puts, which "
                f"{self._groups} balanced groups cannot share equally."
            )

    def _by_group(self, choose: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        slices = zip(*(each.chunk(self._groups, self._axis) for each in tensors), strict=True)
        return torch.cat([choose(*each) for each in slices], self._axis)

    def init_mask(self, p: Tensor, sparsity: float) -> Tensor:
        return self._by_group(lambda part: SET.init_mask(self, part, sparsity), p)

    def update_mask(self, p: Tensor, mask: Tensor, sparsity: float) -> Tensor:
        if p.grad is None:
            return mask
        return self._by_group(functools.partial(self._regrown, sparsity), p, mask, p.grad.abs())
