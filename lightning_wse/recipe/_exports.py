"""Finds, before the first phase, what would keep a later one from exporting its model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_wse.callbacks import ExportToHuggingFace
from lightning_wse.recipe._check import Outline
from lightning_wse.recipe._errors import UsageError


def check_exports(outlines: Sequence[Outline]) -> None:
    """Of the phases that are going to run."""
    taken: dict[Path, str] = {}
    for outline in outlines:
        phase, trainer = outline.phase, outline.trainer
        if phase.command != "fit" or trainer.fast_dev_run:  # type: ignore[attr-defined]
            continue
        owner: Any = outline.model._owner if phase.keeps_own_checkpoints else trainer
        for export in (each for each in owner.callbacks if isinstance(each, ExportToHuggingFace)):
            with phase.placing_errors():
                export._check(owner.model if phase.keeps_own_checkpoints else outline.model)
                if export.path.resolve() in taken and not export.overwrite:
                    raise UsageError(
                        f"ExportToHuggingFace: {taken[export.path.resolve()]} exports to {export.path} too. "
                        "Give the callback to the last phase only, or set `overwrite: true`."
                    )
            taken[export.path.resolve()] = phase.label
