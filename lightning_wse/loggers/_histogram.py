"""Histograms of whatever a run logs, which may be diverging."""

import numpy as np
from torch import Tensor

# A range below this share of the values' size has too few floats in it for NumPy to place the bins' edges.
_NARROWEST = 1e-12


def values_and_bins(tensor: Tensor, count: int) -> tuple[np.ndarray, int | np.ndarray]:
    """The finite values, and the `bins` with which `numpy.histogram` accepts them."""
    dense = tensor.detach().cpu().to_dense()
    values = dense[dense.isfinite()].double().numpy()
    if not values.size:
        return values, count
    low, high = values.min(), values.max()
    margin = _NARROWEST * max(abs(low), abs(high))
    return values, np.linspace(low - margin, high + margin, count + 1) if high - low < margin else count
