"""The formulas that never turn back. Each becomes a learning-rate class and its weight-decay twin."""

import bisect
import math

from torch.optim import Optimizer

from lightning_wse.optim._scheduler import Scheduler, Tags


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def checked_milestones(name: str, milestones: list[int]) -> list[int]:
    if list(milestones) != sorted(milestones) or min(milestones, default=0) < 0:
        raise ValueError(f"{name} must be step counts in rising order, not {milestones!r}.")
    return list(milestones)


class Constant(Scheduler):
    def __init__(
        self, optimizer: Optimizer, learning_rate: float, total_iters: int | None = None, param_group_tags: Tags = None
    ) -> None:
        """One value throughout.

        Args:
            learning_rate: The value.
            total_iters: How many updates it lasts as a child of a sequential scheduler.
        """
        self._check(learning_rate=learning_rate)
        self.val = learning_rate
        super().__init__(optimizer, total_iters, param_group_tags=param_group_tags)

    def value_at(self, step: int) -> float:
        return self.val


class Polynomial(Scheduler):
    total_iters: int

    def __init__(
        self,
        optimizer: Optimizer,
        initial_learning_rate: float,
        end_learning_rate: float,
        total_iters: int,
        power: float = 1.0,
        cycle: bool = False,
        param_group_tags: Tags = None,
    ) -> None:
        """From the initial value to the end value along ``(1 - t / total_iters) ** power``, and then level.

        Args:
            cycle: Past the end, stretch the curve to the next multiple of ``total_iters`` instead.
        """
        self._check(initial_learning_rate=initial_learning_rate, end_learning_rate=end_learning_rate, power=power)
        self._check(total_iters=total_iters, positive=cycle)
        self.initial_val, self.end_val, self.power, self.cycle = initial_learning_rate, end_learning_rate, power, cycle
        super().__init__(optimizer, total_iters, param_group_tags=param_group_tags)

    def value_at(self, step: int) -> float:
        length = self.total_iters * (max(1, math.ceil(step / self.total_iters)) if self.cycle else 1)
        if step >= length:
            return self.end_val
        return self.end_val + (self.initial_val - self.end_val) * math.pow(1 - step / length, self.power)


class Linear(Polynomial):
    def __init__(
        self,
        optimizer: Optimizer,
        initial_learning_rate: float,
        end_learning_rate: float,
        total_iters: int,
        cycle: bool = False,
        param_group_tags: Tags = None,
    ) -> None:
        """A straight line from the initial value to the end value in ``total_iters`` updates, and then level.

        Args:
            cycle: Past the end, stretch the line to the next multiple of ``total_iters`` instead.
        """
        super().__init__(optimizer, initial_learning_rate, end_learning_rate, total_iters, 1.0, cycle, param_group_tags)


class CosineDecay(Scheduler):
    total_iters: int

    def __init__(
        self,
        optimizer: Optimizer,
        initial_learning_rate: float,
        end_learning_rate: float,
        total_iters: int,
        param_group_tags: Tags = None,
    ) -> None:
        """Half a cosine from the initial value to the end value in ``total_iters`` updates, and then level."""
        self._check(
            initial_learning_rate=initial_learning_rate, end_learning_rate=end_learning_rate, total_iters=total_iters
        )
        self.initial_val, self.end_val = initial_learning_rate, end_learning_rate
        super().__init__(optimizer, total_iters, param_group_tags=param_group_tags)

    def value_at(self, step: int) -> float:
        return cosine(self.initial_val, self.end_val, step / self.total_iters if step < self.total_iters else 1)


class FromInitial(Scheduler):
    """A formula that starts from one value."""

    def __init__(self, optimizer: Optimizer, initial: float, tags: Tags, total_iters: int | None = None) -> None:
        self._check(initial_learning_rate=initial)
        self.initial_val = initial
        super().__init__(optimizer, total_iters, param_group_tags=tags)


class InverseSquareRootDecay(FromInitial):
    def __init__(
        self,
        optimizer: Optimizer,
        initial_learning_rate: float = 1.0,
        scale: float = 1.0,
        warmup_steps: float = 1.0,
        param_group_tags: Tags = None,
    ) -> None:
        """The initial value times ``scale / sqrt(max(t, warmup_steps))``: level at first, with no ramp."""
        self._check(scale=scale)
        self._check(warmup_steps=warmup_steps, positive=True)
        self.scale, self.warmup_steps = scale, warmup_steps
        super().__init__(optimizer, initial_learning_rate, param_group_tags)

    def value_at(self, step: int) -> float:
        return self.initial_val * self.scale / math.sqrt(max(step, self.warmup_steps))


class Exponential(FromInitial):
    total_iters: int

    def __init__(
        self,
        optimizer: Optimizer,
        initial_learning_rate: float,
        total_iters: int,
        decay_rate: float,
        staircase: bool = False,
        param_group_tags: Tags = None,
    ) -> None:
        """The initial value times ``decay_rate ** (t / total_iters)``.

        Args:
            staircase: Whether to round the exponent down.
        """
        self._check(decay_rate=decay_rate)
        self._check(total_iters=total_iters, positive=True)
        self.decay_rate, self.staircase = decay_rate, staircase
        super().__init__(optimizer, initial_learning_rate, param_group_tags, total_iters)

    def _periods(self, time: float) -> float:
        return time // self.total_iters if self.staircase else time / self.total_iters

    def value_at(self, step: int) -> float:
        return self.initial_val * math.pow(self.decay_rate, self._periods(step))


class InverseExponentialTimeDecay(Exponential):
    def __init__(
        self,
        optimizer: Optimizer,
        initial_learning_rate: float,
        step_exponent: float,
        total_iters: int,
        decay_rate: float,
        staircase: bool = False,
        param_group_tags: Tags = None,
    ) -> None:
        """The initial value over ``1 + decay_rate * x``, where ``x = t ** step_exponent / total_iters``.

        Args:
            staircase: Whether to round ``x`` down.
        """
        self._check(step_exponent=step_exponent)
        self.step_exponent = step_exponent
        super().__init__(optimizer, initial_learning_rate, total_iters, decay_rate, staircase, param_group_tags)

    def value_at(self, step: int) -> float:
        return self.initial_val / (1 + self.decay_rate * self._periods(step**self.step_exponent))


class PiecewiseConstant(Scheduler):
    def __init__(
        self, optimizer: Optimizer, learning_rates: list[float], milestones: list[int], param_group_tags: Tags = None
    ) -> None:
        """Each value in turn.

        Args:
            learning_rates: One more than there are milestones.
            milestones: The update counts at which the next value takes over.
        """
        if len(learning_rates) != len(milestones) + 1:
            raise ValueError(
                f"{self._named('learning_rates')} needs {len(milestones) + 1} entries for the milestones {milestones}, "
                f"not {len(learning_rates)}."
            )
        for value in learning_rates:
            self._check(learning_rates=value)
        self.vals, self.milestones = list(learning_rates), checked_milestones(self._named("milestones"), milestones)
        super().__init__(optimizer, param_group_tags=param_group_tags)

    def value_at(self, step: int) -> float:
        return self.vals[bisect.bisect_right(self.milestones, step)]


class Step(FromInitial):
    def __init__(
        self,
        optimizer: Optimizer,
        initial_learning_rate: float,
        step_size: int,
        gamma: float,
        param_group_tags: Tags = None,
    ) -> None:
        """The initial value, multiplied by ``gamma`` after every ``step_size`` updates."""
        self._check(gamma=gamma)
        self._check(step_size=step_size, positive=True)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, initial_learning_rate, param_group_tags)

    def value_at(self, step: int) -> float:
        return self.initial_val * math.pow(self.gamma, step // self.step_size)


class MultiStep(FromInitial):
    def __init__(
        self,
        optimizer: Optimizer,
        initial_learning_rate: float,
        gamma: float,
        milestones: list[int],
        param_group_tags: Tags = None,
    ) -> None:
        """The initial value, multiplied by ``gamma`` at each of the ``milestones``."""
        self._check(gamma=gamma)
        self.gamma, self.milestones = gamma, checked_milestones(self._named("milestones"), sorted(milestones))
        super().__init__(optimizer, initial_learning_rate, param_group_tags)

    def value_at(self, step: int) -> float:
        return self.initial_val * self.gamma ** bisect.bisect_right(self.milestones, step)


class Multiplicative(FromInitial):
    def __init__(
        self, optimizer: Optimizer, initial_learning_rate: float, coefficient: float, param_group_tags: Tags = None
    ) -> None:
        """The initial value, multiplied by ``coefficient`` after every update."""
        self._check(coefficient=coefficient)
        self.coefficient = coefficient
        super().__init__(optimizer, initial_learning_rate, param_group_tags)

    def value_at(self, step: int) -> float:
        return self.initial_val * self.coefficient**step
