"""Keeps ``--optimizer=AdamW`` and ``--lr_scheduler=StepLR`` working in every LightningCLI that imports this package."""

from typing import TypeVar

_Class = TypeVar("_Class", bound=type)


def unlisted(cls: _Class) -> _Class:
    """Hide ``cls`` and its subclasses from a search for a bare name that starts at one of torch's classes.

    jsonargparse refuses a name that two subclasses share, and ours have torch's names. It looks no further than a class
    that was defined inside a function, so one of those goes between ``cls`` and each base from torch.
    """

    def beneath(base: type) -> type:
        class Unlisted(base):
            pass

        return Unlisted

    cls.__bases__ = tuple(beneath(base) if base.__module__.startswith("torch.") else base for base in cls.__bases__)
    return cls
