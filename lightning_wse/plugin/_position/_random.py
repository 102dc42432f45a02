"""The states of random number generators, as plain data that is cheap to take and to compare."""

import array
import collections
import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lightning_wse.plugin._position._parts import is_a, parts_of

States = dict[str, Any]
_KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
# Each is up to 5 kB of every checkpoint.
_LONGEST_TAPE = 256


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if generator is random or isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return version, array.array("I", words).tobytes(), gauss
    if isinstance(generator, np.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    return _without_arrays(generator.get_state(legacy=False))


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif generator is random or isinstance(generator, random.Random):
        version, words, gauss = state
        generator.setstate((version, tuple(array.array("I", words)), gauss))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _with_arrays(state)
    else:
        generator.set_state(_with_arrays(state))


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(each) for key, each in value.items()}
    return (value.dtype.str, value.tobytes()) if isinstance(value, np.ndarray) else value


def _with_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_arrays(each) for key, each in value.items()}
    return np.frombuffer(value[1], value[0]).copy() if isinstance(value, (tuple, list)) else value


def _has_state(value: object) -> bool:
    return is_a(value, *_KINDS) and not is_a(value, random.SystemRandom)


class Generators:
    """This process's three global generators, and those that `find` has found."""

    def __init__(self) -> None:
        self._slots: dict[str, tuple[dict[Any, Any], Any]] = {}

    def find(self, **roots: object) -> None:
        parts = parts_of(**roots).items()
        self._slots = {f"{path}.{key}": (part, key) for path, part in parts for key in part if _has_state(part[key])}

    def _owned(self) -> dict[str, Any]:
        # Looked up each time, since `set_epoch` may replace one.
        return {name: part[key] for name, (part, key) in self._slots.items() if _has_state(part.get(key))}

    def _all(self) -> dict[str, Any]:
        return {"torch": torch.default_generator, "numpy": np.random, "python": random, **self._owned()}

    def states(self, *, only_found: bool = False) -> States:
        return {name: state_of(each) for name, each in (self._owned() if only_found else self._all()).items()}

    def restore(self, states: Mapping[str, Any]) -> None:
        for name, generator in self._all().items():
            if name in states:
                set_state(generator, states[name])


class Tape:
    """What each step of a sampler or a stream found in the generators that it drew from.

    Dropout draws from the same generators between two steps, so the states at the start of a pass are not enough
    to repeat it. A state is kept only where it is not as the previous step left it.
    """

    def __init__(self, generators: Generators, saved: Mapping[str, Any] | None = None) -> None:
        self._generators = generators
        self._steps = 0
        self._left: States = {}
        self._first: dict[str, tuple[int, str, Any]] = {entry[1]: entry for entry in saved["first"]} if saved else {}
        self._later = collections.deque(saved["later"] if saved else (), _LONGEST_TAPE)
        self._recorded = saved["steps"] if saved else 0
        self._playback: dict[int, States] = {}
        for step, name, state in (*self._first.values(), *self._later):
            self._playback.setdefault(step, {})[name] = state

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        step, self._steps = self._steps, self._steps + 1
        if step < self._recorded:
            if step in self._playback:
                self._generators.restore(self._playback.pop(step))
            yield
            return
        before = self._generators.states()
        try:
            yield
        finally:
            for name, after in self._generators.states().items():
                if name in before and after != before[name]:
                    if name not in self._first:
                        self._first[name] = (step, name, before[name])
                    elif before[name] != self._left.get(name):
                        self._later.append((step, name, before[name]))
                    self._left[name] = after

    def stop_playing(self) -> None:
        self._recorded = 0

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps, "first": list(self._first.values()), "later": list(self._later)}
