"""How dense each sparse weight is on average over a run."""

import statistics
from typing import Any

from torch import nn

from lightning_wse.sparsity._filters import Filter
from lightning_wse.sparsity._schedules import Schedule, Updates


def densities_of(section: Any, model: nn.Module, steps: int | None) -> dict[str, float]:
    found: dict[str, float] = {}
    for item in [] if section is None else section if isinstance(section, list) else [section]:
        keys = item if isinstance(item, dict) else {"sparsity": item}
        level = Schedule("sparsity", keys.get("sparsity", keys.get("schedule")), below_one=True)  # type: ignore[arg-type]
        updates = Updates(keys.get("update"))
        latest = (updates.latest((steps or 1) * at // 100) for at in range(100))
        density = 1 - statistics.mean(0 if at is None else level(at, updates.before(at)) for at in latest)
        found = dict.fromkeys(Filter("sparsity", keys.get("param_filter")).select(model), density) | found
    return found
