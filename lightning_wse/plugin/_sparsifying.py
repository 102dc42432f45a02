"""Makes a dense checkpoint sparse, one weight at a time."""

import functools

from torch import Tensor

from lightning_wse.formats._model import Model
from lightning_wse.models._deferred import Deferred, Weights, derived
from lightning_wse.sparsity import DynamicSparsityAlgorithm, SparsityAlgorithm
from lightning_wse.sparsity._configuration import assigned
from lightning_wse.sparsity._sparsifier import made_by


def sparsified(model: Model, algorithms: list[SparsityAlgorithm]) -> tuple[Model, Weights]:
    """With its masks, under the names that a run gives the weights, and that a filter therefore sees."""
    if any(isinstance(each, DynamicSparsityAlgorithm) for each in algorithms):
        raise ValueError("--sparsity: a checkpoint gets static masks. Leave `algorithm` out.")
    # A tied weight is chosen by its first name.
    names = {each: model.description.prefix + name for name, each in reversed(model.weights.items())}
    weights = {name: each for each, name in reversed(names.items())}
    masks, changed = {}, {}
    for name, (like, algorithm) in assigned(algorithms, {name: each.like for name, each in weights.items()}).items():
        masks[name] = Deferred(like.bool(), functools.partial(_mask, algorithm, name, weights[name]))
        changed[weights[name]] = derived(lambda weight, mask: weight.masked_fill(~mask, 0), weights[name], masks[name])
    return Model(model.description, {name: changed.get(each, each) for name, each in model.weights.items()}), masks


def _mask(algorithm: SparsityAlgorithm, name: str, source: Deferred) -> Tensor:
    weight = source.load()
    return made_by(algorithm, lambda: algorithm.init_mask(weight, algorithm._target(0)), name, weight, seed=0, step=0)
