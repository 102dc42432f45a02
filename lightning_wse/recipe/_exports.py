"""The exports of a recipe's phases: what would stop one, and what becomes of one that fails or is absent."""

import contextlib
import functools
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_wse.callbacks import ExportToHuggingFace, PeriodicExport, RollingCheckpoints
from lightning_wse.plugin._patching import swapped
from lightning_wse.recipe._errors import UsageError, describe_mistake
from lightning_wse.recipe._outline import Outline
from lightning_wse.recipe._record import Record


def check_exports(outlines: Sequence[Outline]) -> None:
    """Of the phases that are going to run."""
    for outline in outlines:
        for export in _exports_of(outline):
            with outline.phase.placing_errors():
                export._check(outline.trained)
    check_export_paths(outlines)


def check_export_paths(outlines: Sequence[Outline]) -> None:
    """Needs no file."""
    taken: dict[Path, str] = {}
    for outline in outlines:
        for folder in _numbered_folders(outline):
            if taken.setdefault(folder, outline.phase.label) != outline.phase.label:
                with outline.phase.placing_errors():
                    raise UsageError(
                        f"{taken[folder]} writes its steps to {folder} too. Give each phase its own folder."
                    )
        for export in _exports_of(outline):
            if export.path.resolve() in taken and not export.overwrite:
                with outline.phase.placing_errors():
                    raise UsageError(
                        f"ExportToHuggingFace: {taken[export.path.resolve()]} exports to {export.path} too. "
                        "Give the callback to the last phase only, or set `overwrite: true`."
                    )
            taken[export.path.resolve()] = outline.phase.label


def _numbered_folders(outline: Outline) -> Iterator[Path]:
    """Where files are named by the step, which each phase counts anew unless it carries it."""
    counts_anew = outline.phase.command == "fit" and "global_step" not in outline.phase.carry
    for each in outline.callbacks if counts_anew and not outline.phase.keeps_own_checkpoints else ():
        if isinstance(each, (PeriodicExport, RollingCheckpoints)):
            yield (each.path if isinstance(each, PeriodicExport) else each._folder).resolve()


def tell_of_absent_exports(finished: Outline, record: Record) -> None:
    """It is not made again unasked, since the user may have moved it."""
    checkpoint = record.entries[finished.phase.index].checkpoint
    for export in _exports_of(finished):
        if checkpoint and not (export.path / "config.json").exists():
            command = _command(export, record.resolved(checkpoint))
            finished.phase.notify(f"a skipped phase does not export, and {export.path} has no model. Run: {command}")


@contextlib.contextmanager
def holding_failures(trainer: Trainer, checkpoint: Path) -> Iterator[None]:
    """An export's error waits for the end of the block, which is to save ``checkpoint``."""
    failures: list[tuple[ExportToHuggingFace, Exception]] = []

    def attempt(export: ExportToHuggingFace, write: Callable[..., None], *args: Any) -> None:
        try:
            write(*args)
        except Exception as error:
            failures.append((export, error))

    with contextlib.ExitStack() as stack:
        for each in _among(trainer):
            stack.enter_context(swapped(each, _export=functools.partial(attempt, each, each._export)))
        yield
    for export, error in failures:
        kept = (
            f"The phase's training is kept in {checkpoint}. Once the cause is removed, the same command exports it "
            f"and goes on. Or run: {_command(export, str(checkpoint))}"
        )
        if (message := describe_mistake(error)) is None:
            raise RuntimeError(f"ExportToHuggingFace failed. {kept}") from error
        raise UsageError(f"ExportToHuggingFace: {message} {kept}") from error


def _among(owner: Any) -> list[ExportToHuggingFace]:
    return [each for each in owner.callbacks if isinstance(each, ExportToHuggingFace)]


def _exports_of(outline: Outline) -> list[ExportToHuggingFace]:
    runs = outline.phase.command == "fit" and not outline.trainer.fast_dev_run  # type: ignore[attr-defined]
    return _among(outline.owner or outline.trainer) if runs else []


def _command(export: ExportToHuggingFace, checkpoint: str) -> str:
    options = [f"--{name}={value}" for name in ("tokenizer", "dtype") if (value := getattr(export, name))]
    options += ["--force"] * export.overwrite
    return shlex.join(["lightning-wse", "checkpoint", "convert", checkpoint, str(export.path), *options])
