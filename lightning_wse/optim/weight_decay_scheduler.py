"""Model Zoo's weight-decay schedulers: the learning-rate formulas, with ``val`` in their arguments' names."""

from lightning_wse.optim import _composites, _cycles, _decays
from lightning_wse.optim._scheduler import WeightDecayScheduler
from lightning_wse.optim._twins import twin

__all__ = [
    "ChainedWD",
    "ConstantWD",
    "CosineAnnealingWD",
    "CosineAnnealingWarmRestartsWD",
    "CosineDecayWD",
    "CyclicWD",
    "ExponentialWD",
    "InverseExponentialTimeDecayWD",
    "InverseSquareRootDecayWD",
    "LambdaWD",
    "LinearWD",
    "MultiStepWD",
    "MultiplicativeWD",
    "OneCycleWD",
    "PiecewiseConstantWD",
    "PolynomialWD",
    "ScalePerParamWD",
    "SequentialWD",
    "StepWD",
    "WeightDecayScheduler",
]

ConstantWD = twin(_decays.Constant, "ConstantWD")
PolynomialWD = twin(_decays.Polynomial, "PolynomialWD")
LinearWD = twin(_decays.Linear, "LinearWD")
CosineDecayWD = twin(_decays.CosineDecay, "CosineDecayWD")
InverseSquareRootDecayWD = twin(_decays.InverseSquareRootDecay, "InverseSquareRootDecayWD")
ExponentialWD = twin(_decays.Exponential, "ExponentialWD")
InverseExponentialTimeDecayWD = twin(_decays.InverseExponentialTimeDecay, "InverseExponentialTimeDecayWD")
PiecewiseConstantWD = twin(_decays.PiecewiseConstant, "PiecewiseConstantWD")
StepWD = twin(_decays.Step, "StepWD")
MultiStepWD = twin(_decays.MultiStep, "MultiStepWD")
MultiplicativeWD = twin(_decays.Multiplicative, "MultiplicativeWD")
CosineAnnealingWD = twin(_cycles.CosineAnnealing, "CosineAnnealingWD")
CosineAnnealingWarmRestartsWD = twin(_cycles.WarmRestarts, "CosineAnnealingWarmRestartsWD")
CyclicWD = twin(_cycles.Cyclic, "CyclicWD")
OneCycleWD = twin(_cycles.OneCycle, "OneCycleWD")
LambdaWD = twin(_cycles.Lambda, "LambdaWD")
SequentialWD = twin(_composites.Sequential, "SequentialWD")
ChainedWD = twin(_composites.Chained, "ChainedWD")
ScalePerParamWD = twin(_composites.ScalePerParam, "ScalePerParamWD")
