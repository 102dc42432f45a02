"""How long a fit is, and when it validates."""

import math

from lightning_wse._checks import check_counts
from lightning_wse.callbacks._machinery import Machinery


class LoopCallback(Machinery):
    """The base of `TrainingLoop` and `ValidationLoop`."""

    eval_steps: int | None = None


class ValidationLoop(LoopCallback):
    """One pass over each validation loader, or a set number of batches.

    Args:
        eval_steps: Batches from each loader, which starts again if it runs out. By default one pass.
        hook: The word in the names of the hooks that are called, as in `on_validate_start`.
    """

    def __init__(self, eval_steps: int | None = None, hook: str = "validate") -> None:
        check_counts(1, eval_steps=eval_steps)
        self.eval_steps = eval_steps
        self.hook = hook


class TrainingLoop(LoopCallback):
    """A fit is as long as the smallest of the limits given. Each counts optimizer steps.

    Args:
        num_steps: Steps to run now, whatever the global step is.
        max_steps: The global step to stop at.
        num_epochs: Epochs to run now.
        steps_per_epoch: Batches in each of those epochs. By default, the loader's length.
        eval_frequency: Steps between validations or, as a float, a share of the whole fit. None or 0 is never.
        eval_steps: Batches from each validation loader. By default one pass.
        grad_accum_steps: Batches in each optimizer step.
    """

    def __init__(
        self,
        num_steps: int | None = None,
        max_steps: int | None = None,
        num_epochs: int | None = None,
        steps_per_epoch: int | None = None,
        eval_frequency: int | float | None = 1.0,
        eval_steps: int | None = None,
        grad_accum_steps: int = 1,
    ) -> None:
        check_counts(1, num_steps=num_steps, max_steps=max_steps, num_epochs=num_epochs, eval_steps=eval_steps)
        check_counts(1, steps_per_epoch=steps_per_epoch, grad_accum_steps=grad_accum_steps)
        if num_steps is not None and num_epochs is not None:
            raise ValueError("num_steps and num_epochs both say how long to train now. Give one of them.")
        if not isinstance(eval_frequency, float):
            check_counts(0, eval_frequency=eval_frequency)
        elif not 0 <= eval_frequency <= 1:
            raise ValueError(
                f"eval_frequency={eval_frequency} is a float, and so a share of the fit, from 0 to 1. "
                "For a number of steps, write an integer."
            )
        self.num_steps = num_steps
        self.max_steps = max_steps
        self.num_epochs = num_epochs
        self.steps_per_epoch = steps_per_epoch
        self.eval_frequency = eval_frequency
        self.eval_steps = eval_steps
        self.grad_accum_steps = grad_accum_steps
        # Of the current fit, once its checkpoint is loaded.
        self.total_steps: int | None = None

    def notices(self) -> list[str]:
        return ["loop.steps_per_epoch without num_epochs"] if self.steps_per_epoch and not self.num_epochs else []

    def _check_limited(self) -> None:
        if not (self.num_steps or self.max_steps or self.num_epochs):
            raise ValueError("loop: nothing says how long to train. Give num_steps, max_steps or num_epochs.")

    def _steps(self, global_step: int, batches: int | None) -> int:
        """The length of a fit that starts at ``global_step``, from a loader with that many ``batches``."""
        return self._limited(global_step, self.num_epochs and self.num_epochs * self._steps_in_epoch(batches))

    def _least_final_step(self, global_step: int) -> int:
        """Without the loader, all that is known of some epochs is that they have a step."""
        return global_step + self._limited(global_step, self.num_epochs and 1)

    def _limited(self, global_step: int, by_epochs: int | None) -> int:
        self._check_limited()
        limits = [self.num_steps, by_epochs]
        if self.max_steps is not None:
            if self.max_steps <= global_step:
                raise ValueError(
                    f"loop.max_steps is {self.max_steps}, and training is already at step {global_step}. Raise it, "
                    "or use num_steps, which counts from here."
                )
            limits.append(self.max_steps - global_step)
        return min(limit for limit in limits if limit is not None)

    def _steps_in_epoch(self, batches: int | None) -> int:
        if batches is None:
            raise ValueError("loop.num_epochs needs a loader with a length. Use num_steps or max_steps.")
        if (self.steps_per_epoch or 0) > batches:
            raise ValueError(f"loop.steps_per_epoch is {self.steps_per_epoch}, but the loader has {batches} batches.")
        batches = self.steps_per_epoch or batches
        if batches < self.grad_accum_steps:
            raise ValueError(f"loop.grad_accum_steps is {self.grad_accum_steps}, but an epoch has {batches} batches.")
        return batches // self.grad_accum_steps

    def _steps_in_segment(self, total: int) -> int:
        if isinstance(self.eval_frequency, float):
            return math.ceil(self.eval_frequency * total) or total
        return min(self.eval_frequency or total, total)


class GradientAccumulation(Machinery):
    """Counts the batches of the current optimizer step."""

    def __init__(self, grad_accum_steps: int = 1) -> None:
        self.grad_accum_steps = grad_accum_steps
        self._batches = 0

    @property
    def should_run_optimizer_step(self) -> bool:
        return self._batches % self.grad_accum_steps == 0
