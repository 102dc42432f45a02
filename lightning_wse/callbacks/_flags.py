"""Settings by their dotted names: the micro-batch size, and others that only a cluster has."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lightning_wse._checks import is_integer
from lightning_wse.callbacks._base import Callback

MICRO_BATCH_SIZE = "csx.performance.micro_batch_size"
UNSET: Any = object()
# Any name may follow these.
_OPEN = ("csx.debug.ini", "csx.debug.debug_args")
_MEMORY = ("compile_crd", "execute_crd", "wrk", "act", "cmd", "wgt", "chf")
_SWITCHES = ("lazy_initialization", "retrace_every_iteration", "drop_data", "log_initialization")
KNOWN_FLAGS = (
    MICRO_BATCH_SIZE,
    "csx.performance.transfer_processes",
    "csx.precision.optimization_level",
    "csx.debug.fabric_type_blacklist",
    *(f"csx.debug.{name}" for name in _SWITCHES),
    *(f"csx.debug.{name}_memory_gi" for name in _MEMORY),
    *_OPEN,
)


class Flags(Callback):
    def __init__(self, flags: dict[str, Any] | None = None, **named: Any) -> None:
        """Takes the flags as one mapping, as keywords, or both.

        Args:
            flags: Values by dotted name, such as `{"csx.performance.micro_batch_size": 4}`.
        """
        if flags is not None and not isinstance(flags, Mapping):
            raise ValueError(f"flags must map dotted names to values, and is {flags!r}.")
        self.flags = dict(_flattened(flags or {})) | dict(_flattened(named))
        if not _is_micro_batch_size(size := self.flags.get(MICRO_BATCH_SIZE)):
            raise ValueError(
                f"{MICRO_BATCH_SIZE} is {size!r}. Use 'auto', a positive integer, null, 'explore' or "
                "{explore: {min: 1, max: 8}}."
            )

    def notices(self) -> list[str]:
        """The settings that have no effect here."""
        return [f"{type(self).__name__} {name}" for name in self.flags if name != MICRO_BATCH_SIZE]


class GlobalFlags(Flags):
    """Flags for the whole run."""


class ScopedTrainFlags(Flags):
    """Flags for training."""


class ScopedValidateFlags(Flags):
    """Flags for validation."""


def flag(callbacks: Iterable[Any], name: str, command: str) -> Any:
    """Its value in training, which is "fit", or in validation. A scoped flag goes over a global one."""
    scoped = ScopedTrainFlags if command == "fit" else ScopedValidateFlags
    setting = [each for each in callbacks if isinstance(each, (GlobalFlags, scoped)) and name in each.flags]
    return sorted(setting, key=lambda each: isinstance(each, scoped))[-1].flags[name] if setting else UNSET


def _flattened(flags: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A config may have nested the parts of a name."""
    for key, value in flags.items():
        name = f"{prefix}{key}"
        if name in KNOWN_FLAGS or name.startswith(tuple(f"{each}." for each in _OPEN)):
            yield name, value
        elif isinstance(value, Mapping) and any(each.startswith(f"{name}.") for each in KNOWN_FLAGS):
            yield from _flattened(value, f"{name}.")
        else:
            nearest = difflib.get_close_matches(name, KNOWN_FLAGS, n=1, cutoff=0)[0]
            raise ValueError(f"There is no flag {name!r}. The nearest is {nearest!r}.")


def _is_micro_batch_size(size: Any) -> bool:
    if not isinstance(size, Mapping):
        return size in (None, "auto", "explore") or is_integer(size, 1)
    bounds = size.get("explore")
    if len(size) != 1 or not isinstance(bounds, Mapping) or not bounds.keys() <= {"min", "max"}:
        return False
    given = [bounds[key] for key in ("min", "max") if bounds.get(key) is not None]
    return all(is_integer(each, 1) for each in given) and given == sorted(given)
