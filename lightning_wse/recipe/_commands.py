"""The commands that take a recipe."""

import contextlib
import glob
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from lightning_wse._atomic import atomic_write
from lightning_wse.callbacks._notices import notice_of
from lightning_wse.recipe import _yaml
from lightning_wse.recipe._check import outline
from lightning_wse.recipe._errors import UsageError
from lightning_wse.recipe._exports import check_export_paths
from lightning_wse.recipe._forecast import forecasts
from lightning_wse.recipe._outline import Outline
from lightning_wse.recipe._phase import Phase, notify
from lightning_wse.recipe._plan import as_table
from lightning_wse.recipe._recipe import Recipe
from lightning_wse.recipe._record import Record
from lightning_wse.recipe._run import Run
from lightning_wse.recipe._save_config import SaveNumberedConfig
from lightning_wse.recipe._self_managed import SelfManagedRun
from lightning_wse.recipe._self_managed_check import check_succession, without_effect
from lightning_wse.recipe._succession import check_together
from lightning_wse.wafer._page import page
from lightning_wse.wafer._projection import MOST_SYSTEMS
from lightning_wse.wafer._report import as_text
from lightning_wse.wafer._systems import SYSTEMS


def run(command: str, args: Sequence[str], ckpt_paths: Sequence[str] = ()) -> None:
    """A Trainer method, or `validate_all`."""
    recipe = Recipe(command, args)
    recipe.print_if_asked()
    first, method = recipe.phases[0], "validate" if command == "validate_all" else command
    if recipe.check_only:
        print(_plan(recipe, as_json=False))
        notify(f"{recipe.place}: the backend only checks (compile_only or validate_only), so `{command}` stops here.")
    elif command == "fit" and first.keeps_own_checkpoints:
        SelfManagedRun(recipe, _outlines(recipe.phases, command)).fit()
    elif command == "fit" and recipe.has_phases:
        Run(recipe, _outlines(recipe.phases, command)).run()
    elif first.keeps_own_checkpoints:
        phases = [recipe.parse(each.index, method) if each.command != method else each for each in recipe.phases]
        SelfManagedRun(recipe, _outlines(phases, command)).evaluate(command, _expanded(ckpt_paths))
    elif command == "validate_all":
        if not ckpt_paths or (recipe.ckpt_path and not (recipe.has_train_section and recipe.ckpt_path == "last")):
            raise UsageError("validate_all takes its checkpoints from --ckpt_paths, as in --ckpt_paths 'out/*.ckpt'.")
        for path in _expanded(ckpt_paths):
            notify(f"validating {path}")
            _call(recipe.parse(len(recipe.phases) - 1, method), path)
    elif recipe.has_phases:
        index, path = (len(recipe.phases) - 1, recipe.ckpt_path) if recipe.ckpt_path else _last_trained(recipe)
        _call(recipe.parse(index, method), path)
    else:
        if recipe.has_train_section:
            _outlines([first], command)  # So that a mistake does not wait for the weights to be made.
        _call(first, recipe.ckpt_path)


def _call(phase: Phase, ckpt_path: str | None) -> None:
    """As LightningCLI would."""
    builder = phase.builder
    with phase.placing_errors():
        builder.config.ckpt_path = ckpt_path
        if ckpt_path:
            builder.apply_checkpoint_settings(ckpt_path)
        # Callbacks, then model, then data: each draws the same random numbers as it does there.
        builder.seed()
        trainer = builder.build_trainer(last=[SaveNumberedConfig(builder.dump())])
        builder.call(trainer, builder.build_model(trainer), builder.build_data())


def _last_trained(recipe: Recipe) -> tuple[int, str]:
    record = Record(outline(recipe.phases[0], None, with_data=False).folder, writes=False).read()
    for index, entry in sorted(record.entries.items(), reverse=True):
        if entry.finished and entry.checkpoint and index < len(recipe.phases):
            return index, record.resolved(entry.checkpoint)
    raise UsageError(f"{recipe.place}: no phase has finished in {record.folder}. Run `fit` first, or give --ckpt_path.")


def _expanded(patterns: Sequence[str]) -> list[str]:
    """Each pattern's files with their numbers in order, so that step 10 follows step 9."""
    paths = []
    for pattern in patterns:
        found = [pattern] if "://" in pattern or os.path.isfile(pattern) else glob.glob(pattern, recursive=True)
        if not found:
            raise UsageError(f"--ckpt_paths: no file matches {pattern!r}.")
        paths += sorted(found, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), path))
    return list(dict.fromkeys(paths))


def _outlines(phases: Sequence[Phase], command: str | None, *, with_data: bool = True) -> list[Outline]:
    outlines = [outline(phase, command, with_data=with_data) for phase in phases]
    check_together(outlines, on_this_machine=command is not None)
    return outlines


def _unrun(args: Sequence[str]) -> Recipe:
    recipe = Recipe(None, args)
    if not recipe.files and not recipe.options:
        raise UsageError("Name a recipe, as in: lightning-wse plan recipe.yaml")
    recipe.print_if_asked()
    return recipe


def _unrun_outlines(recipe: Recipe, *, with_data: bool) -> list[Outline]:
    outlines = _outlines(recipe.phases, None, with_data=with_data)
    if recipe.phases[0].keeps_own_checkpoints:
        check_succession(outlines)
        if names := [*recipe.notices, *without_effect(outlines)]:
            notify(f"{recipe.place}: {notice_of(names)}")
    return outlines


def _plan(
    recipe: Recipe, as_json: bool, system: str | None = None, num_csx: int | None = None, html: Path | None = None
) -> str:
    if html is not None:
        _check_output("--html", html, recipe)
    # Standard output is the plan's alone, whatever the user's modules print.
    with contextlib.redirect_stdout(sys.stderr):
        found = list(forecasts(_unrun_outlines(recipe, with_data=False), system, num_csx))
    labelled = {f"P{phase.label[1:]}": (each.plan, each.job) for phase, each in zip(recipe.phases, found, strict=True)}
    if html is not None:
        with atomic_write(html) as file:
            file.write(page(recipe.place or "a recipe", labelled).encode(errors="replace"))
        notify(f"wrote {html}")
    plans = [each.plan for each in found]
    if as_json:
        return json.dumps({"phases": plans}, indent=2)
    return "\n\n".join([as_table(plans), *(f"{label}\n{as_text(plan)}" for label, (plan, _) in labelled.items())])


def plan(args: Sequence[str], *, as_json: bool, system: str | None, num_csx: int | None, html: Path | None) -> None:
    if system is not None and system.upper() not in SYSTEMS:
        raise UsageError(f"--system: there is no system {system!r}. Use {' or '.join(SYSTEMS)}.")
    if num_csx is not None and not 1 <= num_csx <= MOST_SYSTEMS:
        raise UsageError(f"--num_csx: a cluster has from 1 to {MOST_SYSTEMS} systems, not {num_csx}.")
    print(_plan(_unrun(args), as_json, system and system.upper(), num_csx, html))


def _check_output(option: str, path: Path, recipe: Recipe) -> None:
    if path.is_dir():
        raise UsageError(f"{option}: {path} is a folder. Name a file.")
    if path.exists() and any(os.path.exists(each) and path.samefile(each) for each in recipe.files):
        raise UsageError(f"{option}: {path} is the recipe itself. Choose another name.")


def check(args: Sequence[str]) -> None:
    recipe = _unrun(args)
    outlines = _unrun_outlines(recipe, with_data=True)
    check_export_paths(outlines)
    count = len(outlines)
    print(f"{recipe.place or 'The recipe'} is valid ({count} phase{'s' * (count > 1)}).")


def convert(args: Sequence[str], output: Path | None) -> None:
    recipe = _unrun(args)
    with contextlib.redirect_stdout(sys.stderr):
        text = recipe.dump()
    if recipe.is_as_written:
        text = _yaml.dump(recipe.layers[0].settings)  # Without the defaults.
    if recipe.left_out:
        keys = ", ".join(recipe.left_out)
        notify(f"{recipe.place}: a native recipe has one `data.val` and one `ckpt_path`, so it leaves out {keys}.")
    if output is None:
        print(text, end="")
        return
    _check_output("-o", output, recipe)
    with atomic_write(output) as file:
        file.write(text.encode())
