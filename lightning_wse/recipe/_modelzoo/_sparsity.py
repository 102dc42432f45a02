"""Checks a file's `sparsity` section."""

from typing import Any

from lightning_wse.plugin._options import check_choice
from lightning_wse.recipe._errors import UsageError, under_key
from lightning_wse.recipe._modelzoo._sections import listed, section

_KEYS = (
    *("algorithm", "sparsity", "schedule", "param_filter", "init_method", "update", "drop_fraction"),
    *("balance_in_groups", "balance_out_groups"),
)
_CHOICES = {
    "algorithm": ("static", "gmp", "set", "rigl"),
    "init_method": ("random", "topk", "from_zeros", "checkerboard"),
}


def check_sparsity(given: Any, path: str) -> None:
    for item in listed(given):
        keys = {"sparsity": item} if isinstance(item, int | float) else section(item, path, _KEYS)
        section(keys.get("update"), f"{path}.update", ("freq", "start", "stop", "steps"))
        with under_key(path):
            for key in _CHOICES.keys() & keys.keys():
                check_choice(key, str(keys[key]).lower(), _CHOICES[key])
        level = keys.get("sparsity", keys.get("schedule"))
        if not isinstance(level, dict | list) and not (isinstance(level, int | float) and 0 <= level < 1):
            raise UsageError(f"{path}.sparsity: expected a share from 0 up to 1, or a schedule, got {level!r:.80}")
