"""The formulas that both rise and fall. Each becomes a learning-rate class and its weight-decay twin."""

import math
import warnings
from typing import Literal

from torch.optim import Optimizer

from lightning_wse._checks import check_choice
from lightning_wse.optim._decays import FromInitial, cosine
from lightning_wse.optim._scheduler import Scheduler, Tags


class CosineAnnealing(FromInitial):
    def __init__(
        self,
        optimizer: Optimizer,
        initial_learning_rate: float,
        T_max: int,
        eta_min: float = 0.0,
        param_group_tags: Tags = None,
    ) -> None:
        """A cosine that falls from the initial value to ``eta_min`` in ``T_max`` updates, and then rises again."""
        self._check(eta_min=eta_min)
        self._check(T_max=T_max, positive=True)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, initial_learning_rate, param_group_tags)

    def value_at(self, step: int) -> float:
        return cosine(self.initial_val, self.eta_min, step / self.T_max)


class WarmRestarts(FromInitial):
    def __init__(
        self,
        optimizer: Optimizer,
        initial_learning_rate: float,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        param_group_tags: Tags = None,
    ) -> None:
        """Half a cosine from the initial value towards ``eta_min``, which starts again every ``T_0`` updates.

        Args:
            T_mult: The growth of the period. Only 1 is supported.
        """
        self._check(eta_min=eta_min)
        self._check(T_0=T_0, positive=True)
        check_choice(self._named("T_mult"), T_mult, [1])
        self.T_0, self.eta_min = T_0, eta_min
        super().__init__(optimizer, initial_learning_rate, param_group_tags)

    def value_at(self, step: int) -> float:
        return cosine(self.initial_val, self.eta_min, step % self.T_0 / self.T_0)


class Cyclic(Scheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: float,
        max_lr: float,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: Literal["triangular", "triangular2", "exp_range"] = "triangular",
        gamma: float = 1.0,
        scale_mode: Literal["cycle", "iterations"] = "cycle",
        param_group_tags: Tags = None,
    ) -> None:
        """Straight lines from the base value up to the largest and back, over and over.

        Args:
            step_size_up: The updates of a rise.
            step_size_down: The updates of a fall, by default the same.
            mode: ``triangular2`` halves the height each cycle, and ``exp_range`` multiplies it by ``gamma ** t``.
            scale_mode: Whether the height changes by cycle or by update. ``mode`` decides it, as in torch.
        """
        down = step_size_up if step_size_down is None else step_size_down
        self._check(base_lr=base_lr, max_lr=max_lr, step_size_down=down, gamma=gamma)
        self._check(step_size_up=step_size_up, positive=True)
        check_choice(self._named("mode"), mode, ["triangular", "triangular2", "exp_range"])
        check_choice(self._named("scale_mode"), scale_mode, ["cycle", "iterations"])
        for name, given in (("gamma", gamma != 1), ("scale_mode", scale_mode != "cycle")):
            if given and mode != "exp_range":
                warnings.warn(f"{self._named(name)} has no effect with the mode {mode!r}.", stacklevel=2)
        self.base_val, self.max_val, self.mode, self.gamma = base_lr, max_lr, mode, gamma
        self.step_size_up, self.step_size_down = step_size_up, down
        super().__init__(optimizer, param_group_tags=param_group_tags)

    def value_at(self, step: int) -> float:
        up, down = self.step_size_up, self.step_size_down
        cycles, position = divmod(step, up + down)
        height = position / up if position <= up else 1 - (position - up) / down
        if self.mode == "triangular2":
            height *= 0.5**cycles
        elif self.mode == "exp_range":
            height *= self.gamma**step
        return self.base_val + (self.max_val - self.base_val) * height


class OneCycle(FromInitial):
    def __init__(
        self,
        optimizer: Optimizer,
        initial_learning_rate: float,
        max_lr: float,
        total_steps: int = 1000,
        pct_start: float = 0.3,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        param_group_tags: Tags = None,
    ) -> None:
        """Up from the initial value to the largest, then down to the initial value over ``final_div_factor``.

        Args:
            total_steps: The updates of the whole cycle. Past them, the last curve carries on.
            pct_start: The share of them spent rising.
            three_phase: Whether to fall to the initial value first, in as many updates as the rise took.
            anneal_strategy: The shape of each part.
        """
        self._check(initial_learning_rate=initial_learning_rate, max_lr=max_lr, pct_start=pct_start)
        self._check(total_steps=total_steps, final_div_factor=final_div_factor, positive=True)
        check_choice(self._named("anneal_strategy"), anneal_strategy, ["cos", "linear"])
        if pct_start > (most := 0.5 if three_phase else 1):
            raise ValueError(f"{self._named('pct_start')} must be at most {most}, not {pct_start}.")
        rise = pct_start * total_steps - 1
        self._corners = [
            (0.0, initial_learning_rate),
            (rise, max_lr),
            *([(2 * rise, initial_learning_rate)] if three_phase else []),
            (total_steps - 1, initial_learning_rate / final_div_factor),
        ]
        self.total_steps, self.anneal_strategy = total_steps, anneal_strategy
        super().__init__(optimizer, initial_learning_rate, param_group_tags)

    def value_at(self, step: int) -> float:
        # The position after the last update is reached by every complete run, and never used.
        if step == self.total_steps + 1:
            warnings.warn(
                f"{self._named('total_steps')} is {self.total_steps}, and training has gone past it. The last curve "
                "carries on, below zero if it is linear. Raise total_steps, or follow it with another scheduler.",
                stacklevel=2,
            )
        corners = self._corners
        index = next((at for at in range(1, len(corners)) if step <= corners[at][0]), len(corners) - 1)
        (first, start), (last, end) = corners[index - 1 : index + 1]
        progress = (step - first) / (last - first) if last != first else 1
        return cosine(start, end, progress) if self.anneal_strategy == "cos" else start + (end - start) * progress


class Lambda(FromInitial):
    def __init__(self, optimizer: Optimizer, initial_learning_rate: float, param_group_tags: Tags = None) -> None:
        """For subclasses, which override ``value_at``. As it stands, ``initial_val ** 2 * t / 30 * 0.95 ** t``."""
        super().__init__(optimizer, initial_learning_rate, param_group_tags)

    def value_at(self, step: int) -> float:
        return self.initial_val**2 * step / 30 * math.pow(0.95, step)
