"""Temporary changes to single objects that other libraries own."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch.nn import Module


@contextlib.contextmanager
def swapped(owner: object, **values: Any) -> Iterator[None]:
    """Sets attributes of ``owner`` for a while, past any guard in its ``__setattr__``."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            attributes.pop(name, None)
        attributes.update(before)


@functools.cache
def mixed(mixin: Any, base: Any) -> type:
    """``base`` with the methods of ``mixin``. It keeps its name, which profilers report."""
    return type(base.__name__, (mixin,) if issubclass(mixin, base) else (mixin, base), {})


@contextlib.contextmanager
def extended(owner: object, mixin: type, **values: Any) -> Iterator[None]:
    """Gives ``owner`` the methods of ``mixin``, and the attributes that they need, for a while."""
    base: Any = type(owner)
    owner.__class__ = mixed(mixin, base)
    try:
        with swapped(owner, **values):
            yield
    finally:
        owner.__class__ = base


@contextlib.contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Afterwards each module has its own mode again, which `train` would not give it."""
    modes = [(each, each.training) for each in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training
