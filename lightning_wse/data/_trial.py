"""Reads some samples before work starts."""

import time
from typing import TypeVar

import numpy as np

from lightning_wse.data._base import Samples

_Samples = TypeVar("_Samples", bound=Samples)
_MOST_SAMPLES, _SECONDS = 2000, 1.0


def tried(samples: _Samples) -> _Samples:
    """A small set is read whole. Of a large one, enough to show a wrong setting, which validation would meet late."""
    deadline, rng = time.monotonic() + _SECONDS, np.random.default_rng(0)
    for index in np.linspace(0, len(samples) - 1, min(len(samples), _MOST_SAMPLES)).round():
        samples.sample(int(index), rng)
        if time.monotonic() > deadline:
            break
    return samples
