"""Values that follow the step count, and the steps at which masks change."""

import bisect
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from lightning_wse._checks import is_integer, is_number

GivenValue = float | list[float] | dict[str, Any]

_KINDS: dict[str, Callable[..., float]] = {
    "constant": lambda t, value: value,
    "linear": lambda t, init, slope: init + slope * t,
    "exp": lambda t, init, gamma, final=1.0: final - (final - init) * math.exp(min(gamma * t, 700)),
    "power": lambda t, init, beta: init * math.exp(min(math.log(beta) * t, 700)),
    "cosine": lambda t, init, half_period, minimum=0.0: (
        minimum + (init - minimum) * (1 + math.cos(math.pi * t / half_period)) / 2
    ),
}


class Schedule:
    """A share from 0 to 1: a number, a list with an entry for each update of the masks, or a formula."""

    def __init__(self, name: str, given: GivenValue, *, below_one: bool) -> None:
        self._formula: Callable[..., float] | None = None
        self._options: dict[str, Any] = {}
        self._values: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        if isinstance(given, Mapping):
            self._options = dict(given)
            self._formula = _formula(name, self._options.pop("type", None), self._options)
            self._values = [round(self._formula(0, **self._options), 12)]
        for value in self._values or [given]:
            if not (is_number(value) and 0 <= value <= 1) or (below_one and value == 1):
                raise ValueError(
                    f"{name} must be a share in [0, 1{')' if below_one else ']'}, or a schedule that starts at one, "
                    f"and has {value!r:.80}."
                )
        self.is_constant = self._formula in (None, _KINDS["constant"]) and len(self._values) == 1

    def __call__(self, step: int, updates: int) -> float:
        if self._formula is None:
            return float(self._values[updates % len(self._values)])
        return min(max(self._formula(step, **self._options), 0.0), 1.0)


def _formula(name: str, kind: object, options: dict[str, Any]) -> Callable[..., float]:
    if (formula := _KINDS.get(str(kind).lower())) is None:
        raise ValueError(f"{name}: its type is {kind!r}. Use one of {', '.join(_KINDS)}.")
    _, *parameters = inspect.signature(formula).parameters.values()
    needed = {each.name for each in parameters if each.default is each.empty}
    if not needed <= options.keys() <= {each.name for each in parameters}:
        raise ValueError(f"{name}: the type {kind} takes {', '.join(map(str, parameters))}, and has {[*options]}.")
    for key, value in options.items():
        if not is_number(value) or (key in ("beta", "half_period") and value <= 0):
            raise ValueError(f"{name}.{key} must be a {'positive ' * is_number(value)}number, not {value!r:.80}.")
    return formula


class Updates:
    """By default every step."""

    def __init__(self, given: Mapping[str, Any] | None) -> None:
        given = {} if given is None else given
        if not isinstance(given, Mapping) or not (given.keys() <= {"freq", "start", "stop"} or [*given] == ["steps"]):
            raise ValueError(f"update takes either freq, start and stop, or steps, and is {given!r:.80}.")
        freq, start, stop = given.get("freq", 1), given.get("start") or 0, given.get("stop")
        steps = given.get("steps", [0])
        valid = is_integer(freq, 1) and is_integer(start) and (stop is None or is_integer(stop, start + 1))
        if not (valid and isinstance(steps, list | tuple) and steps and all(map(is_integer, steps))):
            raise ValueError(
                f"update needs whole steps, a freq of at least 1 and a stop after its start: {given!r:.80}."
            )
        self._steps = sorted(set(steps)) if "steps" in given else range(start, stop or 2**62, freq)

    def __contains__(self, step: int) -> bool:
        return step in self._steps

    def before(self, step: int) -> int:
        """How many updates come before that step."""
        return bisect.bisect_left(self._steps, step)

    def latest(self, step: int) -> int | None:
        """The last update up to that step."""
        count = self.before(step + 1)
        return self._steps[count - 1] if count else None
