"""Model Zoo's learning-rate schedulers. Their values are absolute, not factors of the optimizer's ``lr``."""

from lightning_wse.optim import _composites, _cycles, _decays
from lightning_wse.optim._scheduler import LRScheduler

__all__ = [
    "ChainedLR",
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CosineDecayLR",
    "CyclicLR",
    "ExponentialLR",
    "InverseExponentialTimeDecayLR",
    "InverseSquareRootDecayLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PiecewiseConstantLR",
    "PolynomialLR",
    "ScalePerParamLR",
    "SequentialLR",
    "StepLR",
]


class ConstantLR(_decays.Constant, LRScheduler):
    """One learning rate throughout."""


class PolynomialLR(_decays.Polynomial, LRScheduler):
    """A power curve between two learning rates."""


class LinearLR(_decays.Linear, LRScheduler):
    """A straight line between two learning rates."""


class CosineDecayLR(_decays.CosineDecay, LRScheduler):
    """Half a cosine between two learning rates."""


class InverseSquareRootDecayLR(_decays.InverseSquareRootDecay, LRScheduler):
    """A learning rate that falls with the root of the step."""


class ExponentialLR(_decays.Exponential, LRScheduler):
    """A learning rate that shrinks by a factor in each period."""


class InverseExponentialTimeDecayLR(_decays.InverseExponentialTimeDecay, LRScheduler):
    """A learning rate that falls with a power of the step."""


class PiecewiseConstantLR(_decays.PiecewiseConstant, LRScheduler):
    """Learning rates that change at milestones."""


class StepLR(_decays.Step, LRScheduler):
    """A learning rate that drops at even intervals."""


class MultiStepLR(_decays.MultiStep, LRScheduler):
    """A learning rate that drops at milestones."""


class MultiplicativeLR(_decays.Multiplicative, LRScheduler):
    """A learning rate that shrinks at every update."""


class CosineAnnealingLR(_cycles.CosineAnnealing, LRScheduler):
    """A learning rate that falls and rises along a cosine."""


class CosineAnnealingWarmRestarts(_cycles.WarmRestarts, LRScheduler):
    """A learning rate that falls along a cosine, again and again."""


class CyclicLR(_cycles.Cyclic, LRScheduler):
    """A learning rate that zigzags between two values."""


class OneCycleLR(_cycles.OneCycle, LRScheduler):
    """A learning rate that rises once and falls once."""


class LambdaLR(_cycles.Lambda, LRScheduler):
    """A learning rate for a subclass to define."""


class SequentialLR(_composites.Sequential, LRScheduler):
    """Learning-rate schedulers, one after another."""


class ChainedLR(_composites.Chained, LRScheduler):
    """The product of learning-rate schedulers."""


class ScalePerParamLR(_composites.ScalePerParam, LRScheduler):
    """A learning-rate scheduler times each group's factor."""


class ChainedScheduler(ChainedLR):
    """Another name for ``ChainedLR``."""
