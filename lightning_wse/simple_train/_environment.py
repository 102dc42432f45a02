"""Environment variables for a run."""

import os
from collections.abc import Mapping
from typing import Any

import torch


def checked_variables(given: Any) -> dict[str, str]:
    if not isinstance(given, Mapping | None):
        raise ValueError(f"env_vars: expected a mapping from names to values, got {given!r:.80}")
    for name, value in (given or {}).items():
        if not isinstance(name, str) or not name or {"=", "\0"} & set(name):
            raise ValueError(f"env_vars: {name!r:.80} cannot be the name of a variable.")
        # YAML has by now lost whether it was `true` or `on`, and `1.10` or `1.1`.
        if type(value) not in (str, int) or "\0" in str(value):
            raise ValueError(f"env_vars.{name}: expected text or an integer, got a {type(value).__name__}. Quote it.")
    return {name: str(value) for name, value in (given or {}).items()}


def set_variables(given: Any) -> None:
    variables = checked_variables(given)
    os.environ.update(variables)
    # torch has read it already, and the ranks that start later would otherwise differ from this one.
    if (threads := variables.get("OMP_NUM_THREADS", "")).isdecimal() and int(threads):
        torch.set_num_threads(int(threads))
