"""A phase's `freeze` key."""

import fnmatch
from collections.abc import Sequence

from lightning.pytorch import LightningModule

from lightning_wse._checks import nearest
from lightning_wse.recipe._errors import UsageError
from lightning_wse.recipe._messages import first_few


def unmatched(model: LightningModule, globs: Sequence[str]) -> list[str]:
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    return [glob for glob in globs if not fnmatch.filter(names, glob)]


def freeze(model: LightningModule, globs: Sequence[str]) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for glob in unmatched(model, globs):
        hint = nearest(glob, [f"{glob}.*"] if fnmatch.filter(parameters, f"{glob}.*") else parameters)
        raise UsageError(
            f"freeze: {glob!r} matches no parameter. Their names are like {first_few(list(parameters))}.{hint}"
        )
    for glob in globs:
        for name in fnmatch.filter(parameters, glob):
            parameters[name].requires_grad_(False)
